"""A language model that scores text and writes none: its head, its format, `predict` and the export."""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.text.pairs.encoder import Pairs
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder, Row
from litpolicy.errors import require
from litpolicy.lightning_modules.language.evaluation import display
from litpolicy.lightning_modules.language.weights.given import ModelOrName
from litpolicy.lm.engine import Engine
from litpolicy.lm.hub import classifiers
from litpolicy.lm.hub.reward_format import RewardFormat, ScoreHead
from litpolicy.lm.packing import Pass, Tokens
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.machine.shards import shard_of
from litpolicy.runtime.types import Checkpoint, Json

from .algorithm import PreferenceAlgorithm

ROWS_LOOKED_AT = 1000  # to tell whether the prompts are all of one form


class ScoringAlgorithm(PreferenceAlgorithm):
    """Has a head that turns the state at a text's last token into a score.

    Attributes:
        reward_format: The form of text that it is trained on, which `predict` and the export keep to.
    """

    writes_answers = False
    peft_task_type = "SEQ_CLS"

    def __init__(self, model_name_or_path: ModelOrName, **settings: Any) -> None:
        super().__init__(model_name_or_path, **settings)
        self.reward_format: RewardFormat | None = None
        if self.stop_token_ids is not None or self.stop_strings is not None:
            self.warnings.add("model.stop_token_ids and model.stop_strings have no effect: nothing is written.")
        require(not self.grammar, f"{type(self).__name__} writes no answers, so it takes no model.grammar.")
        self.grammar = {}

    def scores(self, inputs: Pass) -> Tensor:
        """Run one pass, in which each sequence has one target after its text: (sequences,)."""
        scores: Tensor = self.head(self.lm.engine.last_states(inputs))
        return scores

    # Getting ready

    def row_request(self, stage: str) -> RowRequest:
        """Ask for pairs, or for `predict` each row's answers as they are."""
        return RowRequest("answers" if stage == "predict" else "pairs")

    def check_model(self) -> None:
        """Refuse a model whose export nothing could load."""
        classifiers.require_exportable(self.lm.source)

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Have each answer tokenised with its prompt as one text."""
        return Pairs(self.lm.tokeniser, self.lm.source.max_positions, self._format_of(rows))

    def _format_of(self, rows: TextSplits) -> RewardFormat:
        """Return the trained format. Rows to train on decide it, and are themselves taken as they are."""
        as_given = RewardFormat("mixed", self.lm.settings.chat_template_kwargs or {})
        if self.trainer.state.fn in ("validate", "test"):
            return self.reward_format or as_given
        examples = rows.examples("train", range(min(rows.size("train"), ROWS_LOOKED_AT)))
        chats = {self.lm.tokeniser.is_chat(example) for example in examples if example}
        self.reward_format = (
            as_given if len(chats) != 1 else replace(as_given, prompts="chat" if any(chats) else "text")
        )
        return self.reward_format

    def add_networks(self) -> list[Engine]:
        """Make the head. The language model's own is not trained, unless it is the embedding too."""
        network = self.lm.network
        unused = network.get_output_embeddings()
        if unused.weight is not network.get_input_embeddings().weight:
            for weight in unused.parameters():
                weight.requires_grad_(False)
                shard_of(weight).requires_grad_(False)
        self.head = ScoreHead(unused.weight.shape[1])
        stored = classifiers.stored_head(self.lm.source)
        if stored is not None:
            self.head.weight.detach().copy_(stored)
        return []

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the format."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["reward_format"] = asdict(self._format)

    def adopt_settings(self, checkpoint: Checkpoint) -> None:
        """Have rows that are only to be scored put into the trained format."""
        self.reward_format = self.reward_format or RewardFormat(**checkpoint["litpolicy"]["reward_format"])
        super().adopt_settings(checkpoint)

    @property
    def _format(self) -> RewardFormat:
        return self.reward_format or RewardFormat("mixed", self.lm.settings.chat_template_kwargs or {})

    # Using it

    def predict_step(self, batch: list[Row], batch_idx: int) -> pd.DataFrame:
        """Score each row's answers: one as `score`, a pair as `chosen_score` and `rejected_score`, more as `scores`."""
        numbers = [row.number for row in batch]
        examples = self.text_splits.examples("predict", numbers)
        limit = self.lm.source.max_positions or math.inf
        texts = {}
        for row, example in enumerate(examples):
            for place, answer in enumerate(example.answers if example else ()):
                assert example is not None
                ids = self._format.ids(self.lm.tokeniser, replace(example, completion=answer))
                if answer and len(ids) < limit:
                    texts[row, place] = Tokens.of(ids, [0])
        keys = list(texts)
        found: dict[tuple[int, int], float] = {}
        for inputs in self.lm.passes(list(texts.values())):
            found.update(zip((keys[index] for index in inputs.sequences), self.scores(inputs).tolist(), strict=True))
        lines = []
        for row, (number, example) in enumerate(zip(numbers, examples, strict=True)):
            scores = [found.get((row, place)) for place in range(len(example.answers) if example else 0)]
            lines.append({"row": number, **_line(example, scores)})
            if lines[-1]["note"]:
                self.warnings.add(f"Some answers get no score ({lines[-1]['note']}); their `note` says so.")
        return pd.DataFrame(lines)

    def ready_to_export(self, *, merge_lora: bool) -> AbstractContextManager[None]:
        """Have the base at hand, since the export is always merged."""
        return super().ready_to_export(merge_lora=True)

    def export(self, folder: Path, *, merge_lora: bool, dtype: torch.dtype = torch.float32) -> None:
        """Write a sequence classifier, with any adapter merged into it."""
        model = self.lm.plain()
        source = self.lm.exported_source
        classifiers.save_classifier(model, self.head.weight, source, self._format, folder, type(self).__name__, dtype)
        self.lineage.save(folder, self.lm.source.named, self.data)

    def usage(self) -> str:
        """Write the model card's section on scoring."""
        return classifiers.classifier_usage(self.lm.source, self._format, self.card_processor)


def _line(example: Example | None, scores: list[float | None]) -> Json:
    if example is None or not scores:
        return {"prompt": display.as_cell(example.prompt if example else None), "note": "no answer to score"}
    line: Json = {"prompt": display.as_cell(example.prompt)}
    if len(scores) == 1:
        line |= {"answer": display.last_words(example.answers[0]), "score": scores[0]}
    elif example.has_sides and len(scores) == 2:
        line |= {"chosen_score": scores[0], "rejected_score": scores[1]}
    else:
        line["scores"] = scores
    return line | {"note": "an answer is empty, or too long for the model" if None in scores else ""}
