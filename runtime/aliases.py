"""What earlier releases called things. Everything that is kept only for their programs and configs is here."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Modules that defined a public name, or the type of a documented hook's argument or result.
MOVED_MODULES = {
    "litpolicy.callbacks.trackio_logger": "litpolicy.callbacks.loggers.trackio",
    "litpolicy.datamodules.market_live": "litpolicy.datamodules.market.live",
    "litpolicy.lightning_modules.base": "litpolicy.lightning_modules.core.algorithm",
    "litpolicy.lightning_modules.iql_policy": "litpolicy.lightning_modules.offline.policy",
    "litpolicy.lightning_modules.rollout": "litpolicy.lightning_modules.language.rollout_algorithm",
    "litpolicy.lightning_modules.samples": "litpolicy.lightning_modules.language.rollout",
    "litpolicy.lm.answer": "litpolicy.lm.sampling.requests",
}
# In a version 1 config, a monitor with one of these endings is minimised, whichever task or reward logs it.
MINIMISED_ENDINGS = ("drawdown", "fees")


class _MovedModules(MetaPathFinder, Loader):
    """Answers an import of an old path with the module that is there now."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


def install() -> None:
    """Make the old paths importable. Nothing is imported until one of them is."""
    sys.meta_path.append(_MovedModules())
