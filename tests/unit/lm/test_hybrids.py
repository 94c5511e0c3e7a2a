"""Models with recurrent layers: shared prefixes and branching states, against the plain paths."""

import random

import pytest
import torch

from litpolicy.lm.kernels import segments
from litpolicy.lm.kernels.recurrent import layers as recurrent
from litpolicy.lm.kernels.recurrent.delta_rule import gated_delta_rule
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


@pytest.mark.parametrize(("family", "in_c"), [("qwen3_5_text", False), ("qwen3_5_text", True), ("bamba", False)])
def test_any_tree_has_the_log_probabilities_and_gradients_of_its_rows_when_checkpointed(family, in_c, monkeypatch):
    monkeypatch.setattr("litpolicy.lm.self_check.is_worth_compiling", lambda config: in_c)
    monkeypatch.setattr(segments, "CHUNK", 4)
    monkeypatch.setattr(recurrent, "CHUNK", 4)
    engine, notes = engine_for(family, gradient_checkpointing=True)
    assert (notes, engine.layout.delta_rule_in_c) == ([], in_c)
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


@pytest.mark.parametrize(("length", "key_size", "value_size"), [(1, 8, 8), (16, 5, 19), (17, 16, 3), (50, 24, 40)])
def test_the_delta_rule_in_c_has_the_results_and_gradients_of_a_plain_loop(length, key_size, value_size):
    torch.manual_seed(length)
    sizes = [(length, 2, key_size)] * 2 + [(length, 4, value_size), (length, 4), (length, 4), (4, key_size, value_size)]
    inputs = [torch.randn(3, *size, requires_grad=True) for size in sizes]

    def plain(query, key, value, g, beta, initial_state, use_qk_l2norm_in_kernel):
        query, key = (torch.nn.functional.normalize(x, dim=-1).repeat_interleave(2, 2) for x in (query, key))
        state, outputs = initial_state, []
        for token in range(length):
            state = state * g[:, token, :, None, None].exp()
            change = beta[:, token, :, None] * (value[:, token] - (key[:, token, :, None] @ state)[:, :, 0])
            state = state + key[:, token, :, :, None] * change[:, :, None]
            outputs.append((query[:, token, :, None] @ state)[:, :, 0] / key_size**0.5)
        return torch.stack(outputs, 1), state

    def results(scan):
        *vectors, g, beta, first = inputs
        output, last = scan(*vectors, -g.abs() / 9, beta.sigmoid(), initial_state=first, use_qk_l2norm_in_kernel=True)
        return output, last, *torch.autograd.grad(output.sin().sum() + last.square().sum(), inputs)

    torch.testing.assert_close(results(gated_delta_rule), results(plain), rtol=1e-3, atol=1e-4)
