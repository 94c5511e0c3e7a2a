"""The settings that IQL trains side by side."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from litpolicy.errors import require

from .choice import Candidate

MAX_CRITICS = 16
MAX_TEMPERATURES = 16
Setting = float | list[float]


@dataclass(frozen=True)
class Grid:
    """A critic for each expectile and strength of sparsity, and a candidate for each temperature and critic.

    Both are counted in that order, with the first setting changing slowest.
    """

    temperatures: list[float]
    expectiles: list[float]
    strengths: list[float]  # empty where there is no sparsity

    @classmethod
    def of(cls, temperature: Setting, expectile: Setting, sparsity: Setting) -> "Grid":
        """Check IQL's keys. Temperatures and expectiles are sorted, so that later candidates are bolder."""
        grid = cls(sorted(_distinct(temperature)), sorted(_distinct(expectile)), _distinct(sparsity))
        require(grid.expectiles and grid.temperatures, "model.expectile and model.temperature each need a number.")
        require(all(0 < one < 1 for one in grid.expectiles), "model.expectile must lie strictly between 0 and 1.")
        require(all(0 <= one < 1e6 for one in grid.temperatures), "model.temperature must be from 0 to a million.")
        require(all(0 <= one < 1e6 for one in grid.strengths), "model.sparsity must be at least 0.")
        require(
            grid.critics <= MAX_CRITICS,
            f"model.sparsity and model.expectile take at most {MAX_CRITICS} combinations, not {grid.critics}.",
        )
        require(len(grid.temperatures) <= MAX_TEMPERATURES, f"model.temperature takes at most {MAX_TEMPERATURES}.")
        return grid

    @property
    def critics(self) -> int:
        """The number of pairs of twin Q, each with its V."""
        return len(self.expectiles) * max(1, len(self.strengths))

    @property
    def middle(self) -> int:
        """The candidate with the middle temperature and expectile, and the first strength."""
        critic = len(self.expectiles) // 2 * max(1, len(self.strengths))
        return len(self.temperatures) // 2 * self.critics + critic

    def place(self, candidate: int) -> tuple[float, int]:
        """Return a candidate's temperature, and the index of its critic."""
        index, critic = divmod(candidate, self.critics)
        return self.temperatures[index], critic

    def candidates(self) -> list[Candidate]:
        """Name each candidate by the settings of which there are several."""
        settings = {"temperature": self.temperatures, "expectile": self.expectiles, "sparsity": self.strengths}
        varied = [[f"{key}_{value:g}" for value in values] for key, values in settings.items() if len(values) > 1]
        has_losses = len(self.strengths) > 1
        return [Candidate(", ".join(names), f"q_loss/{names[-1]}" if has_losses else "") for names in product(*varied)]

    def by_strength(self, q_losses: Tensor) -> dict[str, Tensor]:
        """Average the critics' losses for each of several strengths, under the names that the candidates give them."""
        if len(self.strengths) < 2:
            return {}
        means = q_losses.view(len(self.expectiles), -1).mean(0)
        return {f"q_loss/sparsity_{strength:g}": mean for strength, mean in zip(self.strengths, means, strict=True)}


def _distinct(setting: Setting) -> list[float]:
    return [setting] if isinstance(setting, int | float) else list(dict.fromkeys(setting))
