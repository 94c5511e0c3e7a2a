"""Passes with recomputed blocks, against the stock model's gradient."""

from dataclasses import replace

import pytest
import torch

from litpolicy.lm.packing import Tokens, padded_passes
from support.lm.engines import engine_for, stock

ROWS = [[7, 8, 9] * 30 + [index, 5] * 60 for index in range(2)]
BATCH = [Tokens.of(row[:1], row[1:]) for row in ROWS]


@pytest.mark.parametrize(
    ("family", "lora"),
    [("llama", {"r": 2}), ("gemma2", None), ("qwen3_5_text", None), ("mixtral", {}), ("bloom", None)],
)
def test_the_gradient_is_that_of_a_plain_forward_even_if_the_model_runs_otherwise_before_backward(family, lora):
    engine, _ = engine_for(family, lora=lora)
    engine.model.eval()
    plain = stock(engine)
    (inputs,) = engine.passes(BATCH, 999)
    loss = engine.score(replace(inputs, recomputed_blocks=2)).log_probs.mean()
    with torch.no_grad():
        engine.score(next(padded_passes({0: BATCH[0]}, 999)))
    loss.backward()
    ids = torch.tensor(ROWS)
    plain(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).mean().backward()
    for ours, theirs in zip(engine.model.parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=1e-3, atol=1e-5)


def test_each_recomputed_block_keeps_only_its_input():
    engine, _ = engine_for("llama", {"num_hidden_layers": 4}, lora={"r": 2})
    (inputs,) = engine.passes(BATCH, 999)

    def kept(blocks):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            engine.hidden(replace(inputs, recomputed_blocks=blocks))
        return sum(sizes)

    assert kept(4) < 0.15 * kept(0) < 0.4 * kept(0) < kept(2) < 0.6 * kept(0)
