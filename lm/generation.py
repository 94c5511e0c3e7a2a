"""Greedy answers, under the given settings alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from .engine import Engine, evaluating
from .tokenising import Tokeniser

MAX_ROWS = 32


@dataclass(frozen=True)
class Stops:
    """Where an answer ends."""

    max_new_tokens: int
    token_ids: list[int]
    strings: list[str]


@dataclass(frozen=True)
class Answer:
    """What the model wrote. The text has no stop token, but keeps a stop string."""

    text: str
    stopped: bool  # by itself, not by running out of tokens


def answer(
    engine: Engine,
    tokeniser: Tokeniser,
    prompts: Sequence[list[int]],
    stops: Stops,
    budget: int,
    max_positions: int | None,
) -> list[Answer]:
    """Answer each prompt as if it were alone. At most about `budget` prompt tokens run together."""
    from transformers import GenerationConfig

    model, answers = engine.plain(), dict[int, Answer]()
    base = getattr(model, "get_base_model", lambda: model)()
    # Whatever a call leaves unset is inherited from the model's own config, so that is put aside.
    own, base.generation_config = base.generation_config, GenerationConfig()
    try:
        for members, limit in _batches(engine, prompts, stops.max_new_tokens, budget, max_positions):
            width = len(prompts[members[-1]])
            ids = torch.tensor([[0] * (width - len(prompts[i])) + prompts[i] for i in members], device=engine.device)
            mask = torch.tensor([[0] * (width - len(prompts[i])) + [1] * len(prompts[i]) for i in members]).to(ids)
            settings = GenerationConfig(
                max_new_tokens=limit,
                do_sample=False,
                use_cache=True,
                eos_token_id=stops.token_ids or None,
                pad_token_id=stops.token_ids[0] if stops.token_ids else 0,
                stop_strings=stops.strings or None,
            )
            with evaluating(model), torch.no_grad():
                rows = model.generate(
                    input_ids=ids, attention_mask=mask, generation_config=settings, tokenizer=tokeniser.tokenizer
                )
            answers |= {
                i: _ended(row, tokeniser, stops) for i, row in zip(members, rows[:, width:].tolist(), strict=True)
            }
    finally:
        base.generation_config = own
    return [answers[index] for index in range(len(prompts))]


def _batches(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: int, budget: int, max_positions: int | None
) -> Iterator[tuple[list[int], int]]:
    """Prompts of like length, shortest first, with the tokens that they may add."""
    room = max_positions or 10**9
    members: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        length = len(prompts[index])
        # Only a model that passed the packing check is known to ignore padding on the left.
        may_pad = engine.packs and length + new_tokens <= min(room, engine.packs_up_to)
        fits = len(members) < MAX_ROWS and (len(members) + 1) * length <= budget
        if members and not (fits and (may_pad or length == len(prompts[members[-1]]))):
            yield members, min(new_tokens, room - len(prompts[members[-1]]))
            members = []
        members.append(index)
    if members:
        yield members, min(new_tokens, room - len(prompts[members[-1]]))


def _ended(ids: list[int], tokeniser: Tokeniser, stops: Stops) -> Answer:
    end = next((index for index, token in enumerate(ids) if token in stops.token_ids), None)
    text = tokeniser.decode(ids[:end])
    cuts = [text.index(string) + len(string) for string in stops.strings if string in text]
    return Answer(text[: min(cuts, default=None)], end is not None or bool(cuts))
