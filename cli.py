"""The command line: `python cli.py fit --config iql.yaml`."""

import gc
import importlib.util
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

if not __package__ and "litpolicy" not in sys.modules:
    # Run as a file from a checkout, whatever its folder is called: make that folder the package `litpolicy`.
    _root = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _root]
    _spec = importlib.util.spec_from_file_location(
        "litpolicy", _root / "__init__.py", submodule_search_locations=[str(_root)]
    )
    assert _spec is not None
    assert _spec.loader is not None
    sys.modules["litpolicy"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["litpolicy"])


EXIT_SECONDS = 10  # that a failed command gives its threads and exit handlers
# That an idle thread makes before it sleeps. The usual 300,000 keep the thread that it waits for from a busy core.
SPINS = 3000


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A user's mistake ends in a short message and exit status 2."""
    if _answer_without_torch(sys.argv[1:] if arguments is None else arguments):
        return
    if arguments is not None:
        _run(arguments)
        return
    # The process is ours alone. An import that Ctrl-C breaks off may raise anything, or carry on half done.
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    # Huge pages for large tensors, on Linux: far fewer page faults. torch reads this when it first allocates.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "OMP_WAIT_POLICY" not in os.environ:  # OpenMP reads these when it is loaded
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    _import_commands()
    signal.signal(signal.SIGINT, before)
    try:
        _run(sys.argv[1:])
    except SystemExit as stop:
        if stop.code:
            _see_to_exit(stop.code if isinstance(stop.code, int) else 1)
        raise
    except Exception:
        traceback.print_exc()
        _see_to_exit(1)
        raise SystemExit(1) from None


def _answer_without_torch(arguments: list[str]) -> bool:
    """Show the short help, refuse an unknown command, or run `compare`. Returns whether that was all to do."""
    from litpolicy.command_line.usage import short_help
    from litpolicy.errors import UsageError

    try:
        text = short_help(arguments)
        if text is not None:
            print(text)
            raise SystemExit(0)
        if arguments[0] != "compare":
            return False
        from litpolicy.command_line.comparison.command import compare

        compare(arguments[1:])
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    return True


def _import_commands() -> None:
    """Import the commands with the garbage collector off, and keep it away from what they made.

    It would walk the libraries' million objects again and again: while they load, during training, and at exit.
    """
    gc.disable()
    try:
        importlib.import_module("litpolicy.command_line.commands")
    finally:
        gc.freeze()
        gc.enable()


def _run(arguments: list[str]) -> None:
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from litpolicy.command_line.commands import Commands
    from litpolicy.command_line.terminal import terminal
    from litpolicy.errors import RunError, UsageError, stop_status, summary_of
    from litpolicy.runtime.machine.process import (
        flushing_denormals,
        keep_freed_memory,
        limit_kernel_caches,
        without_cudnn_attention,
    )

    keep_freed_memory()
    limit_kernel_caches()
    try:
        with terminal(), flushing_denormals(), without_cudnn_attention():
            Commands(arguments)
    except SIGTERMException:
        raise SystemExit(143) from None  # Lightning's own exit status for it is 0
    except BaseException as error:
        status = stop_status(error)
        if status:
            raise SystemExit(status) from None
        message = str(error) if isinstance(error, UsageError) else summary_of(error)
        if message is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        if isinstance(error, RunError):
            raise SystemExit(error.status) from None
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def _see_to_exit(status: int) -> None:
    """Make sure that the process ends. Python would wait for a reward's hung threads, and NCCL for its peers."""
    import torch.distributed as dist

    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    if dist.is_available() and dist.is_initialized():
        os._exit(status)
    timer = threading.Timer(EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


if __name__ == "__main__":
    main()
