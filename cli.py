"""The command line: `python cli.py fit --config iql.yaml`."""

import importlib.util
import sys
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


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A user's mistake ends in a short message and exit status 2."""
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from litpolicy.commands import Commands
    from litpolicy.errors import UsageError
    from litpolicy.terminal import terminal
    from litpolicy.tuning import flushing_denormals, keep_freed_memory, limit_kernel_caches

    keep_freed_memory()
    limit_kernel_caches()
    try:
        with terminal(), flushing_denormals():
            Commands(sys.argv[1:] if arguments is None else arguments)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except SIGTERMException:
        raise SystemExit(143) from None  # Lightning's own exit status for it is 0


if __name__ == "__main__":
    main()
