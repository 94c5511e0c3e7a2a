"""Models as rewards: a sequence classifier with its own tokenizer, or a module over the policy's token ids."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.hub.classifiers import HEAD_FILE, read_head
from litpolicy.lm.hub.location import locate
from litpolicy.lm.hub.reward_format import RewardFormat, stock_ids
from litpolicy.lm.hub.source import EXPORT_FILE, ModelSource, find_source, quiet_bars, without_hub_kernels
from litpolicy.lm.packing import shared_length
from litpolicy.lm.pictures.messages import pictures_of, with_marks_changed
from litpolicy.lm.pictures.picture import without_marks
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json, Metrics

from .picture_models import PictureScorer, past_any_picture

Encode = Callable[[Example], list[int]]
BATCH = 16
LONG_PROMPT = "too_long/prompt"  # the metrics of what does not fit into a classifier
LONG_ANSWER = "too_long/answer"
UNSEEN_PICTURES = "unseen_pictures"


class ModelReward:
    """A reward that is moved to the policy's device, and always called on all the rows at once."""

    model: Any = None
    device = torch.device("cpu")
    day: date | None = None  # the run's, for a chat template that prints the date

    def load(self, device: torch.device) -> None:
        """Get ready, outside the time limit of a call."""
        self.model = self.model.to(device)
        self.device = device


class ClassifierReward(ModelReward):
    """A sequence classifier's opinion of the text, and of its pictures if it takes any.

    Args:
        name_or_path: A Hub id or a folder.
        label: The class to reward, by name or number. A model with one output needs none.
        output: The class's probability, or its raw logit. Unset: the logit of a model with one output.
        include_prompt: Whether it reads the prompt as well as the completion.
    """

    def __init__(
        self,
        name_or_path: str,
        label: str | int | None = None,
        output: Literal["probability", "logit"] | None = None,
        include_prompt: bool = True,
    ) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.name_or_path = name_or_path
        self.include_prompt = include_prompt
        self.__name__ = name_or_path.rstrip("/").rpartition("/")[2]
        with self._explaining():
            self._location = locate(name_or_path, None, Warnings())
            export = self._location.json(EXPORT_FILE) or {}
        self._format = None
        if "reward_format" in export:
            upgrade("export", export, name_or_path)
            require(include_prompt, f"model.rewards: {name_or_path} was trained with the prompt, so it must read it.")
            self._format = RewardFormat(**export["reward_format"])
            self.__name__ = "reward_model" if self.__name__ == "export" else self.__name__
        self.config = self._load(AutoConfig)
        self.tokenizer = self._load(AutoTokenizer)
        kinds = self.config.architectures or ["ForSequenceClassification"]
        has_head_beside = HEAD_FILE in self._location.files
        require(
            has_head_beside or any(kind.endswith("ForSequenceClassification") for kind in kinds),
            f"model.rewards: {name_or_path} is a {kinds[0]}, not a sequence classifier.",
        )
        require(output in (None, "probability", "logit"), "model.rewards: output is probability or logit.")
        labels = {0: "LABEL_0"} if has_head_beside else self.config.id2label
        index = {str(key).lower(): number for number, name in labels.items() for key in (number, name)}
        require(
            str(label).lower() in index or (label is None and len(labels) == 1),
            f"model.rewards: choose one of the labels of {name_or_path} ({listing(labels.values(), 10)}), as in "
            f"{name_or_path}:{labels[len(labels) - 1]}.",
        )
        self.index = index.get(str(label).lower(), 0)
        self.output = output or ("logit" if label is None else "probability")
        self._source: ModelSource | None = None
        self._pictures: PictureProcessor | None = None  # if it is to be shown any
        self._scorer: PictureScorer | None = None
        if has_head_beside or PictureProcessor(name_or_path, self.config, self.tokenizer, {}).takes_pictures:
            source = find_source(name_or_path)
            processor = PictureProcessor(name_or_path, source.config, source.tokenizer, source.processor_files)
            if has_head_beside or processor.is_usable:
                self._source = source
                self._pictures = processor
                self.tokenizer = source.tokenizer  # whose template may be the processor's

    def _load(self, loader: Any, **options: object) -> Any:
        with self._explaining(), without_hub_kernels(), quiet_bars():
            place = self._location
            return loader.from_pretrained(place.name, trust_remote_code=False, **place.options, **options)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(
                f"model.rewards: {self.name_or_path} cannot be loaded as a reward model ({brief(error, 120)}). A "
                "function is given as file.py:name."
            ) from error

    def load(self, device: torch.device) -> None:
        """Read the weights, which is left until everything cheap has been checked."""
        from transformers import AutoModelForSequenceClassification

        if self.model is None and self._source is not None and self._pictures is not None:
            with self._explaining():
                head = read_head(self._location)
            if head is None:
                self._pictures = None
            else:
                self._scorer = PictureScorer(self._source, self._pictures, head, device)
                self.model = self._scorer.model
        if self.model is None:
            dtype = "auto" if device.type == "cuda" else torch.float32
            self.model = self._load(AutoModelForSequenceClassification, dtype=dtype, use_kernels=False).eval()
        super().load(device)

    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        row_examples: Sequence[Example] = (),
        row_counts: Sequence[Metrics] = (),
    ) -> list[float | None]:
        """Score each text. One that is too long loses the start of its prompt; if the answer itself is, it gets None.

        A score of part of an answer would let the model hide anything in the rest.

        Args:
            prompts: Texts or conversations.
            completions: The answer to each, in the same form.
            row_examples: The rows, whose tools and variables the chat template is given too.
            row_counts: For each row, where to note what did not fit.
        """
        self.load(self.device)
        examples = row_examples or [Example(prompt) for prompt in prompts]
        counts = row_counts or [{} for _ in prompts]
        encode = self._encoder()
        rows = []
        for example, prompt, completion, noted in zip(examples, prompts, completions, counts, strict=True):
            exchange = self._as_it_reads(replace(example, prompt=prompt, completion=completion), noted)
            rows.append(self._fitted(encode, exchange, noted))
        distinct = sorted({row for row in rows if row is not None}, key=len)
        if not distinct:
            return [None] * len(rows)
        logits = self._logits(distinct) if self._scorer is None else self._scorer.logits(distinct)
        if self.output == "probability":
            apart = logits.shape[1] == 1 or self.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if apart else logits.softmax(-1)
        scores = dict(zip(distinct, logits[:, self.index].tolist(), strict=True))
        return [None if row is None else scores[row] for row in rows]

    def _logits(self, rows: list[tuple[int, ...]]) -> Tensor:
        """Run a stock classifier on padded batches: (rows, labels)."""
        pad = self.config.get_text_config().pad_token_id
        size = 1 if pad is None else BATCH  # a decoder finds its last token by the padding
        batches = (_padded(rows[start : start + size], pad or 0, self.device) for start in range(0, len(rows), size))
        with torch.no_grad():
            return torch.cat([self.model(**batch).logits.float() for batch in batches])

    def _as_it_reads(self, example: Example, counts: Metrics) -> Example:
        """Take the pictures out of an exchange if it cannot be shown them, and count that."""
        if self._sees_pictures or not (pictures_of(example.prompt) or pictures_of(example.completion)):
            return example
        counts[UNSEEN_PICTURES] = 1.0
        texts = {"prompt": example.prompt, "completion": example.completion, "plain_prompt": example.plain_prompt}
        changed: Json = with_marks_changed(texts, partial(without_marks, stand_in=""))
        return replace(example, **changed)

    @cached_property
    def _sees_pictures(self) -> bool:
        return self._pictures is not None and self._pictures.is_usable

    @property
    def _limit(self) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        return int(min(self.tokenizer.model_max_length, positions))

    def _fitted(self, encode: Encode, example: Example, counts: Metrics) -> tuple[int, ...] | None:
        """Tokenise an exchange within the classifier's length, and count what did not fit."""
        ids = encode(example)
        excess = max(len(ids) - self._limit, 0)
        opening = int(ids[0] in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id))  # which is always kept
        fits = True
        if excess:
            if self._pictures is not None:
                excess = past_any_picture(ids, opening + excess, self._pictures) - opening
            silence = "" if isinstance(example.completion, str) else [{"role": "assistant", "content": ""}]
            prompt_length = shared_length(ids, encode(replace(example, completion=silence)))
            fits = opening + excess <= prompt_length
        counts[LONG_PROMPT] = max(counts.get(LONG_PROMPT, 0.0), float(excess > 0 and fits))
        counts[LONG_ANSWER] = max(counts.get(LONG_ANSWER, 0.0), float(not fits))
        return (*ids[:opening], *ids[opening + excess :]) if fits else None

    def _encoder(self) -> Encode:
        """Choose how an exchange is tokenised. A policy's answer is text, even where it spells a control token."""
        form = self._format
        if form is None:
            tokeniser = Tokeniser(self.tokenizer, [], self.day, pictures=self._pictures)
            return partial(stock_ids, tokeniser, include_prompt=self.include_prompt)
        tokeniser = Tokeniser(self.tokenizer, [], self.day, form.chat_template_kwargs, pictures=self._pictures)
        quoted = tokeniser.template.controls.quoted
        return lambda example: form.ids(tokeniser, replace(example, completion=quoted(example.completion)))


class ModuleReward(ModelReward):
    """A module as a reward. Its `forward(input_ids, attention_mask)` gets prompt and answer, padded on the right."""

    def __init__(self, module: nn.Module, pad: int) -> None:
        self.model = module.eval()
        self.pad = pad
        self.__name__ = type(module).__name__

    def __call__(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[float]:
        """Score each row. The module returns (batch,) or (batch, 1), as a tensor or as `.logits`."""
        rows = [(*prompt, *ids) for prompt, ids in zip(prompt_ids, completion_ids, strict=True)]
        scores: list[float] = []
        for start in range(0, len(rows), BATCH):
            with torch.no_grad():
                output = self.model(**_padded(rows[start : start + BATCH], self.pad, self.device))
            scores += torch.as_tensor(getattr(output, "logits", output)).flatten().tolist()
        return scores


def _padded(rows: list[tuple[int, ...]], pad: int, device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[*row, *[pad] * (width - len(row))] for row in rows], device=device),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device),
    }
