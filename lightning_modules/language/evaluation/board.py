"""Show answers and their pictures in TensorBoard. They hold the user's data, so no other logger gets them."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning.fabric.loggers.logger import Logger
from lightning.pytorch.loggers import TensorBoardLogger

from litpolicy.lm.pictures.picture import Picture
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.storage.redaction import redacted

from .display import first_answers, pictures_seen
from .thumbnails import strip


@dataclass(frozen=True)
class Board:
    """A run's logger at one update. Unless that is TensorBoard's, it shows nothing."""

    logger: Logger | None
    update: int

    def show_text(self, tag: str, markdown: str) -> None:
        """Log text, without any secret in it."""
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_text(tag, redacted(markdown), self.update)

    def show_pictures(self, tag: str, pictures: Sequence[Picture]) -> None:
        """Log small copies of any pictures, side by side."""
        if pictures and isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_image(tag, strip(pictures), self.update)

    def show_answers(
        self, split: str, examples: Sequence[Example], answers: Sequence[Answer], tokeniser: Tokeniser
    ) -> None:
        """Log a split's first answers, and the pictures that each was written for."""
        if answers:
            self.show_text(f"{split}/answers", first_answers(examples, answers, tokeniser))
        for number, (example, answer) in enumerate(zip(examples, answers, strict=False), 1):
            self.show_pictures(f"{split}/answers/{number}", pictures_seen(example, answer))
