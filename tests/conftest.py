import importlib
import inspect
import os
import re
import runpy
import signal
from pathlib import Path

import pytest

SLOW_NAMES = {"cli", "fit", "start", "in_subprocess", "on_two_processes", "subprocess", "refused", "real_data"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
runpy.run_path(str(Path(__file__).parent.parent / "cli.py"))  # makes this checkout the package `litpolicy`


def pytest_collection(session):
    importlib.import_module("support.preload")


def pytest_collection_modifyitems(items):
    """Mark as slow each test that starts a process or trains a whole job: `make quick` leaves those out."""
    for item in items:
        if SLOW_NAMES & names_used(item.function):
            item.add_marker(pytest.mark.slow)


def names_used(function, depth=2):
    """The global names in a test, and in the functions of its own file that it calls."""
    names = set(function.__code__.co_names) | set(inspect.signature(function).parameters)
    for name in list(names) if depth else ():
        called = function.__globals__.get(name)
        if inspect.isfunction(called) and called.__module__ == function.__module__:
            names |= names_used(called, depth - 1)
    return names


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test gets its own working folder and row cache, and leaves no seed or remembered secret behind."""
    import datasets

    monkeypatch.chdir(tmp_path)
    for remembered in ("_keys", "_texts"):
        monkeypatch.setattr(f"litpolicy.runtime.storage.redaction.{remembered}", set())
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
    monkeypatch.setenv(
        "PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep
    )  # child processes import `support` too
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture
def refused(capsys):
    """Run the CLI, require the short error, and return it."""
    from support.running import cli

    def run(*arguments, status=2):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli(*arguments)
        message = "Error: " + re.split("^Error: ", capsys.readouterr().err, flags=re.MULTILINE)[-1].strip()
        assert stop.value.code == status
        assert len(message.splitlines()) <= 2
        assert len(message) < 700
        return message

    return run


@pytest.fixture
def brief_estimates(monkeypatch):
    """Cut the fits behind a log's estimates short, for a test that does not judge those."""
    monkeypatch.setattr("litpolicy.tasks.transitions.estimation.fqe.UPDATES", 30)
    monkeypatch.setattr("litpolicy.tasks.transitions.estimation.one_step.networks.MAX_UPDATES", 100)


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("LITPOLICY_TEST_DATA", "/nowhere"))
    if not folder.is_dir():
        pytest.skip("LITPOLICY_TEST_DATA names no folder")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub on loopback, which the real client talks to, here and in child processes."""
    import datasets
    from huggingface_hub import constants

    from support.hub import TOKEN, Hub

    with Hub() as server:
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        # The libraries keep clients of their own, with the address that they were made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        dataset_urls = datasets.config.HUB_DATASETS_URL.replace(datasets.config.HF_ENDPOINT, server.url)
        monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", dataset_urls)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        for calls_another_host in ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"):
            monkeypatch.setattr(datasets.config, calls_another_host, False)
        quiet = dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1")
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", **quiet}.items():
            monkeypatch.setenv(name, value)
        yield server
