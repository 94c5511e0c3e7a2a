"""Run a set of prompts once, as prefix trees, and keep their keys and values for decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import Pair
from litpolicy.lm.kernels.attention.tree import Past
from litpolicy.lm.packing import Pass, Tokens, shared_length, tree_passes

from .prefix_cache import UNKNOWN, PrefixCache


@dataclass(frozen=True)
class Prefilled:
    """What decoding starts from. `stems` and `rests` have one entry for each attention layer."""

    logits: Tensor  # (prompts, vocabulary)
    stems: list[Pair]  # (heads, stem length, size): the opening that all the prompts share
    rests: list[Pair]  # (prompts, heads, longest rest, size)
    states: list[Tensor]  # for each convolution and scan of a recurrent layer, (prompts, …)


@dataclass(frozen=True)
class Stem:
    """An opening that all the prompts share, and whose keys and values are known."""

    length: int
    layers: list[Pair]  # (heads, length, size)

    def find(self, inputs: Pass) -> list[int]:
        """Return where in `layers` each token of a packed pass is, or `UNKNOWN`."""
        return [*range(self.length), *[UNKNOWN] * (inputs.ids.shape[1] - self.length)]


def stem_length(prompts: Sequence[tuple[int, ...]]) -> int:
    """Count the tokens that all of some sorted prompts start with."""
    return shared_length(prompts[0], prompts[-1])


def prefill(
    engine: Engine, prompts: Sequence[tuple[int, ...]], budget: int, cache: PrefixCache | Stem | None = None
) -> Prefilled:
    """Run distinct, sorted prompts in passes of at most `budget` tokens. What a cache holds of them is not run."""
    stem = stem_length(prompts)
    depths = torch.arange(max(map(len, prompts)), device=engine.device)
    logits = []
    stems = []
    rests_by_pass = []
    states_by_pass = []
    for inputs in tree_passes({index: Tokens.of(prompt, [0]) for index, prompt in enumerate(prompts)}, budget):
        tree = engine.tree(inputs)
        tree.kept = []
        tree.kept_at = inputs.predictor.tolist()
        last = inputs.predictor.to(engine.device)
        found = [] if cache is None else cache.find(inputs)
        tree.past = None if cache is None else _past(cache.layers, found, inputs, engine.device)
        tree.flex = tree.flex and tree.past is None
        outputs = last if tree.past is None else torch.searchsorted(tree.past.fresh, last)
        with engine.intercepting_head(partial(torch.index_select, dim=1, index=outputs)):
            logits.append(engine.forward(inputs, tree).logits[0])
        states_by_pass.append(tree.states)
        if isinstance(cache, PrefixCache):
            cache.add_pass(inputs, found, [(keys[0], values[0]) for keys, values in tree.kept])
        index = torch.arange(len(tree.end), device=engine.device)
        off_path = (index > last[:, None]) | (tree.end <= last[:, None])
        # A prompt's own tokens come first, in order. What follows them is padding, and never seen.
        paths = off_path.int().argsort(stable=True)[:, depths.clamp(max=len(index) - 1)]
        shared = [[part[0].index_select(1, paths[0, :stem]) for part in pair] for pair in tree.kept]
        stems = [(keys.float(), values) for keys, values in shared]
        rests_by_pass.append([[part[0][:, paths[:, stem:]].transpose(0, 1) for part in pair] for pair in tree.kept])
    rests = []
    for pieces in zip(*rests_by_pass, strict=True):
        keys, values = (torch.cat(parts).contiguous() for parts in zip(*pieces, strict=True))
        rests.append((keys.float(), values))
    return Prefilled(torch.cat(logits), stems, rests, [torch.cat(parts) for parts in zip(*states_by_pass, strict=True)])


def _past(layers: list[Pair], found: list[int], inputs: Pass, device: torch.device) -> Past | None:
    """Describe what a cache holds of a pass. A prompt's last token always runs, since its logits are needed."""
    slots = torch.tensor(found)
    slots[inputs.predictor] = UNKNOWN
    fresh = (slots == UNKNOWN).nonzero()[:, 0]
    if len(fresh) == len(slots):
        return None
    return Past(layers, slots.clamp(min=0).to(device), fresh.to(device))
