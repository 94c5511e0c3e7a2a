"""The pages of the manual whose commands train on two processes."""

import pytest

from support.manual import pages_with_commands, run_page


@pytest.mark.parametrize("page", pages_with_commands(two_processes=True), ids=lambda page: page.stem)
@pytest.mark.usefixtures("hub")
def test_what_a_page_shows_runs(page):
    run_page(page)
