"""What an offline policy does, for the report and for TensorBoard."""

from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from litpolicy.lightning_modules.offline.algorithm import OfflineAlgorithm
from litpolicy.runtime.display.plots import as_svg, without_glyph_warnings
from litpolicy.tasks.policy.pictures import profile_figures
from litpolicy.tasks.policy.profile import ROWS, PolicyProfile


@dataclass(frozen=True)
class PolicySection:
    """A policy's profile, and its pictures as SVG."""

    profile: PolicyProfile
    pictures: dict[str, bytes]


def show_policy(module: OfflineAlgorithm) -> PolicySection | None:
    """Profile the policy that is scored, whatever its test shows, and send the pictures to TensorBoard."""
    data = module.data
    trainer = module.trainer
    limits = {"test": trainer.limit_test_batches, "val": trainer.limit_val_batches}
    split = next((split for split, limit in limits.items() if limit and data.size(split)), "train")
    rows = torch.randperm(data.size(split), generator=torch.Generator().manual_seed(0))[:ROWS]
    profile = PolicyProfile.of(module.chosen_policy(), split, data.fetch(split, rows))
    if not np.isfinite(profile.actions).all():  # the weights have blown up
        return None
    pictures = {}
    with without_glyph_warnings():
        for name, figure in profile_figures(profile).items():
            pictures[name] = as_svg(figure.axes[0])
            figure.set_layout_engine("none")  # it is laid out now, which takes as long as drawing it
            if isinstance(module.logger, TensorBoardLogger):
                module.logger.experiment.add_figure(f"policy/{name}", figure, module.global_step, close=False)
    return PolicySection(profile, pictures)
