import importlib
import os
import re
import runpy
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SLOWEST_FIRST = ("gpu", "processes", "jobs", "unit")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
runpy.run_path(str(TESTS.parent / "cli.py"))  # makes this checkout the package `litpolicy`


def pytest_collection(session):
    importlib.import_module("support.preload")


def pytest_collection_modifyitems(items):
    """Start with the slow folders, so that only short files are left to share out at the end."""
    items.sort(key=lambda item: SLOWEST_FIRST.index(item.path.relative_to(TESTS).parts[0]))


@contextmanager
def isolation(folder, node):
    """Work in a folder, with an empty row cache. Leave no seed, secret, signal handler or user's module behind."""
    import datasets

    from support.running import take_shortcuts

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    cache = folder.with_name(f"{folder.name}-cache")
    cache.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch, forgetting_imports(folder.parent):
        monkeypatch.chdir(folder)
        for remembered in ("_keys", "_texts"):
            monkeypatch.setattr(f"litpolicy.runtime.storage.redaction.{remembered}", set())
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
        monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)  # child processes import `support` too
        take_shortcuts(monkeypatch, plots=node.path.is_relative_to(TESTS / "unit") or node.get_closest_marker("plots"))
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@contextmanager
def forgetting_imports(scratch):
    """Put `sys.path` back, and drop the modules that came from a test's own files, the examples or the benchmarks."""
    path, before = list(sys.path), set(sys.modules)
    yield
    sys.path[:] = path
    folders = tuple(f"{folder}{os.sep}" for folder in (scratch, TESTS.parent / "examples", TESTS.parent / "benchmarks"))
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(folders):
            del sys.modules[name]


@pytest.fixture(autouse=True, scope="module")
def isolated_module(request, tmp_path_factory):
    """The same for a module's own fixtures, such as a trained run that its tests share. They get one folder."""
    with isolation(tmp_path_factory.mktemp("module"), request.node):
        yield


@pytest.fixture(autouse=True)
def isolated(request, tmp_path):
    with isolation(tmp_path, request.node):
        yield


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
    monkeypatch.setattr("litpolicy.tasks.transitions.estimation.one_step.trees.MAX_ROUNDS", 5)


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


@pytest.fixture
def servers(monkeypatch):
    """Two vLLM servers on loopback, as if they had just been started. They are stand-ins, except in `vllm-check`."""
    from support.rollouts.servers.front import Front, engines

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    fronts = [Front(engine) for engine in engines()]
    yield fronts
    for front in fronts:
        front.close()


@pytest.fixture
def server(servers):
    return servers[0]
