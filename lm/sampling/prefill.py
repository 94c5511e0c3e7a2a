"""Run a set of prompts once, as prefix trees, and keep their keys and values for decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import Pair
from litpolicy.lm.kernels.attention.tree import Past
from litpolicy.lm.kernels.segments import ROOT, known_state, parents_of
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
        last = inputs.predictor.to(engine.device)
        found = [] if cache is None else cache.find(inputs)
        forks: list[int] = []
        if isinstance(cache, PrefixCache) and engine.state_bytes:
            tree.past, forks = _past_with_states(cache, found, inputs, engine.device)
        elif cache is not None:
            tree.past = _past(cache.layers, found, _unknown(found, inputs), engine.device)
        tree.flex = tree.flex and tree.past is None
        kept_at = torch.tensor([*inputs.predictor.tolist(), *forks], device=engine.device)
        if tree.past is not None:
            kept_at = torch.searchsorted(tree.past.fresh, kept_at)
        tree.kept_at = kept_at.tolist()
        outputs = kept_at[: len(last)]
        with engine.intercepting_head(partial(torch.index_select, dim=1, index=outputs)):
            logits.append(engine.forward(inputs, tree).logits[0])
        states_by_pass.append([state[: len(last)] for state in tree.states])
        if isinstance(cache, PrefixCache):
            for row, token in enumerate(forks, len(last)):
                cache.add_states(found[token], [state[row] for state in tree.states])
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


def _unknown(found: list[int], inputs: Pass) -> list[bool]:
    """Mark the tokens that must run. A prompt's last always does, since its logits are needed."""
    must_run = [slot == UNKNOWN for slot in found]
    for token in inputs.predictor.tolist():
        must_run[token] = True
    return must_run


def _past(layers: list[Pair], found: list[int], must_run: list[bool], device: torch.device) -> Past | None:
    """Describe what a cache holds of a pass."""
    if all(must_run):
        return None
    return Past(layers, torch.tensor(found).clamp(min=0).to(device), torch.tensor(must_run).nonzero()[:, 0].to(device))


def _past_with_states(
    cache: PrefixCache, found: list[int], inputs: Pass, device: torch.device
) -> tuple[Past | None, list[int]]:
    """Describe that for a model with recurrent layers, which can go on only from a token whose states are kept.

    Also returns the tokens at which a prompt leaves the cache without such states. A template that has rewritten
    one turn there will do so with the next, so they are worth keeping.
    """
    assert inputs.depth is not None
    parents = parents_of(inputs.depth.tolist())
    must_run = _unknown(found, inputs)
    forks = set()
    for token, parent in reversed(list(enumerate(parents))):
        if must_run[token] and parent != ROOT and found[parent] not in cache.states:
            must_run[parent] = True
            if found[token] == UNKNOWN != found[parent]:
                forks.add(parent)
    past = _past(cache.layers, found, must_run, device)
    if past is None:
        return None, sorted(forks)
    fresh = [token for token, runs in enumerate(must_run) if runs]
    starts = sorted({parents[token] for token in fresh} - {ROOT, *fresh})
    names = {token: place for place, token in enumerate(fresh)} | {ROOT: ROOT}
    names |= {token: known_state(number) for number, token in enumerate(starts)}
    states = [torch.stack(parts) for parts in zip(*(cache.states[found[token]] for token in starts), strict=True)]
    return replace(past, parents=[names[parents[token]] for token in fresh], states=states), sorted(forks)
