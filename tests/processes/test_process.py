import os
import subprocess
import sys

import pytest

from litpolicy.runtime.machine import products

VARYING_LENGTHS = """
import contextlib, psutil, torch
from litpolicy import cli
from litpolicy.runtime.machine import products

with contextlib.suppress(SystemExit):
    cli.main(["fit", "--help_all"])
products.USE_ONEDNN = True
weight = torch.randn(256, 256, requires_grad=True)
for lengths in (range(100, 200), range(200, 500)):
    for length in lengths:
        products.linear(torch.randn(length, 256, requires_grad=True), weight, None).sum().backward()
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(not products.has_onednn(), reason="this CPU has one library for products")
def test_new_lengths_stop_costing_memory():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    done = subprocess.run([sys.executable, "-c", VARYING_LENGTHS], env=env, capture_output=True, text=True, check=True)
    early, late = map(int, done.stdout.split()[-2:])
    assert late - early < 100e6
