"""What DPO, KTO and reward models share: an update over pairs, and their scores on held-out pairs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from litpolicy.data.text.tokens import Pair, Row
from litpolicy.lightning_modules.language.algorithm import LanguageAlgorithm
from litpolicy.lightning_modules.language.evaluation.evaluator import HeldOut, Measurement
from litpolicy.lightning_modules.language.weights.given import ModelOrName
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import in_batches
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.preferences.wording import length_warning

from .pieces import PairPiece, pair_pieces
from .scores import Compared, pair_scores

ROWS_AT_ONCE = 256  # in evaluation, whatever data.batch_size is


class PreferenceAlgorithm(LanguageAlgorithm):
    """Learns from pairs of a better and a worse answer. A subclass writes `compare`.

    Attributes:
        mean_length: The mean number of targets in a chosen answer, in the update or the split that is being compared.
    """

    def __init__(self, model_name_or_path: ModelOrName, **settings: Any) -> None:
        super().__init__(model_name_or_path, **settings)
        self.turn_dropout_off("treat the answers that are compared differently")
        self.mean_length = 1.0

    # What a subclass supplies

    def compare(self, piece: PairPiece) -> dict[str, Tensor]:
        """Run one pass. Returns each pair's `loss`, any `margin` by which its chosen answer leads, and any metrics."""
        raise NotImplementedError

    def begin_comparing(self, split: str, rows: Sequence[Row]) -> None:
        """Do any work on a whole update or held-out split, on all processes together. Each has its share of rows."""

    def before_comparing(self, rows: Sequence[Row]) -> None:
        """Do any work that must precede the passes over some rows."""

    def after_comparing(self) -> None:
        """Do any work that follows an update or an evaluation, on all processes together."""

    # Training

    def remarks_on(self, example: Example) -> list[str]:
        """Tell a preview which answers are the better ones."""
        return [
            f"  Its answer {chosen + 1} is better than answer {rejected + 1}." for chosen, rejected in example.pairs
        ]

    def update(self, batches: list[list[Row]]) -> None:
        """Pack all the update's pairs together, add up the passes' gradients, and step once."""
        rows = [row for batch in batches for row in batch]
        total = self._count_pairs(rows)
        self.begin_comparing("train", rows)
        self.before_comparing(rows)
        pieces = pair_pieces(rows, self.lm)
        if len(pieces) > 1:
            self.trained_weights.make_gradients()
        for piece in pieces:
            values = self._compare(piece)
            loss = values["loss"].sum() / total
            loss.backward()
            for name, value in values.items():  # the reward of a side that a pair lacks is 0
                count = sum(_has_metric(pair, name) for pair in piece.pairs)
                self.train_means.update({name: value.sum() / max(count, 1)}, count)
        self.apply_gradients(self.trained_parameters())
        self.after_comparing()

    def _count_pairs(self, rows: Sequence[Row]) -> int:
        """Count the pairs of all processes, and set `mean_length`."""
        lengths = [sum(row.sequences[index].count for index in pair.chosen) for row in rows for pair in row.pairs]
        total = self.global_count(len(lengths))
        self.mean_length = self.global_count(sum(lengths)) / max(total, 1)
        return total

    def _compare(self, piece: PairPiece) -> dict[str, Tensor]:
        with self.autocast():
            values = self.compare(piece)
        if "margin" not in values:
            return values
        accuracy = (values["margin"].detach().sign() + 1) / 2  # a model without a preference is right half the time
        return {"loss": values["loss"], "accuracy": accuracy} | values

    # Evaluation

    def measure_held_out(self, held_out: HeldOut) -> Measurement:
        """Score the held-out pairs, beside the rule that the longer answer wins."""
        return pair_scores(self.compare_held_out(held_out))

    def on_validation_epoch_end(self) -> None:
        """Score the validation split, and judge it where that is all that the Trainer runs."""
        super().on_validation_epoch_end()
        if self.trainer.state.fn == "validate":
            self._warn_of_length()

    def on_test_epoch_end(self) -> None:
        """Score the test split, and judge it."""
        super().on_test_epoch_end()
        self._warn_of_length()

    def on_train_end(self) -> None:
        """Judge the best weights by their validation, where no test will follow."""
        super().on_train_end()
        if not self.evaluated_rows("test"):
            self._warn_of_length()

    def compare_held_out(self, held_out: HeldOut) -> list[list[Compared]]:
        """Compare the pairs of each row of a split. Rows with the same prompt stay together, to share its tokens."""
        split = held_out.split
        processes = held_out.processes
        order = np.argsort(held_out.splits.prompt_groups(split)[: held_out.count], kind="stable")
        rows = held_out.splits.token_rows(split, np.array_split(order, processes.count)[processes.rank].tolist())
        self._count_pairs(rows)
        self.begin_comparing(split, rows)
        by_row: defaultdict[int, list[Compared]] = defaultdict(list)
        most = math.ceil(len(order) / processes.count)  # so that all processes have as many batches
        for part in in_batches(range(most), ROWS_AT_ONCE, f"Scoring {split}"):
            batch = rows[part.start : part.stop]
            self.before_comparing(batch)
            for piece in pair_pieces(batch, self.lm):
                columns = {name: value.tolist() for name, value in self._compare(piece).items()}
                for index, (row, pair) in enumerate(zip(piece.rows, piece.pairs, strict=True)):
                    own = {name: values[index] for name, values in columns.items() if _has_metric(pair, name)}
                    by_row[row].append(Compared(pair, own, sum(piece.sequences[i].count for i in pair.sequences)))
        self.after_comparing()
        return list(processes.merged(dict(by_row)).values())

    def _warn_of_length(self) -> None:
        warning = length_warning(Outcome.of(self.record.final_results()))
        if warning is not None:
            self.warnings.add(warning)


def _has_metric(pair: Pair, name: str) -> bool:
    """Whether a metric applies to a pair. A labelled answer has only its own side's reward."""
    return bool({"chosen_reward": pair.chosen, "rejected_reward": pair.rejected}.get(name, True))
