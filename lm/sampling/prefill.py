"""Run a set of prompts once, as prefix trees, and keep their keys and values for decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.decode_attention import Pair
from litpolicy.lm.packing import Tokens, shared_length, tree_passes


@dataclass(frozen=True)
class Prefilled:
    """What decoding starts from. `stems` and `rests` have one entry for each attention layer."""

    logits: Tensor  # (prompts, vocabulary)
    stems: list[Pair]  # (heads, stem length, size): the opening that all the prompts share
    rests: list[Pair]  # (prompts, heads, longest rest, size)


def stem_length(prompts: Sequence[tuple[int, ...]]) -> int:
    """Count the tokens that all of some sorted prompts start with."""
    return shared_length(prompts[0], prompts[-1])


def prefill(engine: Engine, prompts: Sequence[tuple[int, ...]], budget: int) -> Prefilled:
    """Run distinct, sorted prompts in passes of at most `budget` tokens."""
    stem = stem_length(prompts)
    depths = torch.arange(max(map(len, prompts)), device=engine.device)
    logits = []
    stems = []
    rests_by_pass = []
    for inputs in tree_passes({index: Tokens.of(prompt, [0]) for index, prompt in enumerate(prompts)}, budget):
        tree = engine.tree(inputs)
        tree.kept = []
        last = inputs.predictor.to(engine.device)
        with engine.intercepting_head(partial(torch.index_select, dim=1, index=last)):
            logits.append(engine.forward(inputs, tree).logits[0])
        index = torch.arange(len(tree.end), device=engine.device)
        off_path = (index > last[:, None]) | (tree.end <= last[:, None])
        # A prompt's own tokens come first, in order. What follows them is padding, and never seen.
        paths = off_path.int().argsort(stable=True)[:, depths.clamp(max=len(index) - 1)]
        stems = [(keys[0][:, paths[0, :stem]].float(), values[0][:, paths[0, :stem]]) for keys, values in tree.kept]
        rests_by_pass.append([[part[0][:, paths[:, stem:]].transpose(0, 1) for part in pair] for pair in tree.kept])
    rests = []
    for pieces in zip(*rests_by_pass, strict=True):
        keys, values = (torch.cat(parts).contiguous() for parts in zip(*pieces, strict=True))
        rests.append((keys.float(), values))
    return Prefilled(torch.cat(logits), stems, rests)
