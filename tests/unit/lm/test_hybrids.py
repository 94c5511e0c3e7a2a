"""Models with recurrent layers: shared prefixes and branching states, against the plain paths."""

import random

import pytest
import torch

from litpolicy.lm.kernels import recurrent, segments
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.requests import Request
from support.lm.engines import engine_for, sampler_for, stock
from support.models import HYBRID, VOCABULARY


def forest(rng):
    """Sequences of few distinct tokens, which therefore branch at every depth."""
    rows = []
    for _ in range(rng.randint(1, 7)):
        start = rng.choice([[], *rows])[: rng.randint(0, 12)]
        rows.append(start + rng.choices([5, 6, 7], k=rng.randint(2, 11)))
    return rows


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_any_tree_has_the_log_probabilities_and_gradients_of_its_rows_also_with_checkpointing(family, monkeypatch):
    monkeypatch.setattr(segments, "CHUNK", 4)
    monkeypatch.setattr(recurrent, "CHUNK", 4)
    engine, notes = engine_for(family, gradient_checkpointing=True)
    assert notes == []
    plain, rng = stock(engine), random.Random(0)
    for _ in range(8):
        rows = forest(rng)
        (inputs,) = engine.passes([Tokens.of(row[:1], row[1:]) for row in rows], 999)
        assert inputs.ids.numel() == len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
        found = engine.score(inputs).log_probs
        found.mean().backward()
        ids = [torch.tensor(rows[index]) for index in inputs.sequences]
        expected = torch.cat([plain(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None]) for row in ids])
        expected.mean().backward()
        torch.testing.assert_close(found, expected[:, 0], rtol=0, atol=1e-4)
    for ours, theirs in zip(engine.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", HYBRID)
def test_the_draws_are_those_of_the_plain_sampler_however_they_are_batched(family):
    engine, _ = engine_for(family, lora={"r": 4})
    requests = [Request(row, seed) for row in forest(random.Random(3)) for seed in range(3)]

    def draws(**settings):
        sample = sampler_for(engine, stop_ids=range(0, VOCABULARY, 9), top_k=3, **settings)
        return [answer.ids for answer in sample(requests)]

    fast = draws()
    assert draws(budget=3) == fast
    assert engine.decodes
    engine.disable("packs", "to compare")
    assert draws() == fast
