"""Open an engine's fast paths only after comparing each with the model's plain forward."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from ..errors import brief
from . import attention
from .decoder import Decoder
from .decoding_weights import decoding_weights
from .engine import Engine, evaluating
from .fused import fuse
from .head import Head
from .loading import is_recurrent
from .packing import Tokens, padded_passes, tree_passes

# The largest relative error of a position's logits that rounding can explain, by the weights' precision.
TOLERANCE = {torch.float32: 5e-4, torch.bfloat16: 0.1}


def self_check(engine: Engine) -> list[str]:
    """Choose the engine's paths. Returns one line for each fast path that stays closed."""
    name, notes = engine.config.model_type, []
    with evaluating(engine.model), torch.no_grad(), torch.autocast(engine.device.type, enabled=False):
        if problem := _attempt(_open_fused_layers, engine):
            notes.append(f"This {name} model keeps its own norms and activations, which are slower: {problem}.")
        if problem := _attempt(_open_head, engine):
            notes.append(f"This {name} model computes its full logits, which takes more memory: {problem}.")
        if problem := _attempt(_open_packing, engine):
            notes.append(f"This {name} model runs on padded rows and `generate`, without sharing prefixes: {problem}.")
        elif engine.device.type == "cuda" and (problem := _attempt(open_flex, engine)):
            engine.flex = False
            notes.append(f"FlexAttention is not used, and attention runs block by block: {problem}.")
        if engine.packs and (problem := _attempt(_open_decoding, engine)):
            notes.append(f"This {name} model answers through `generate`, which is slower: {problem}.")
        elif engine.decodes and engine.device.type == "cuda" and (problem := _attempt(open_static_decoding, engine)):
            engine.static_decoding = False
            notes.append(f"Decoding is not replayed as a CUDA graph: {problem}.")
    engine.packs_up_to = min(engine.packs_up_to, _length_dependent_beyond(engine.config))
    engine.plain()
    return notes


def _attempt(check: Callable[[Engine], str | None], engine: Engine) -> str | None:
    try:
        return check(engine)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a model makes of input that it was not written for
        return brief(error, 100) or type(error).__name__


def _branching_batch(engine: Engine) -> dict[int, Tokens]:
    """Two roots, one with branches at two depths, and a sequence that is another's prefix."""
    vocabulary = engine.model.get_input_embeddings().weight.shape[0]
    a, b, c, d = torch.randint(min(vocabulary, 2000), (4, 9), generator=torch.Generator().manual_seed(0)).tolist()
    sequences = [a + b, a + c, a[:4] + d, a[:7], d + a[:3]]
    return {index: Tokens.of(ids[:1], ids[1:]) for index, ids in enumerate(sequences)}


def _differs(engine: Engine, found: Tensor, expected: Tensor) -> bool:
    found, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (found, expected))
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max()
    coarsest = max(TOLERANCE.get(parameter.dtype, 0.1) for parameter in engine.model.parameters())
    return not error <= coarsest


def _open_fused_layers(engine: Engine) -> str | None:
    work = next(padded_passes(_branching_batch(engine), 1))
    expected = engine.forward(work).logits
    with ExitStack() as undo:
        for layer in fuse(engine.model):
            undo.callback(delattr, layer, "forward")
        if _differs(engine, engine.forward(work).logits, expected):
            return "fused ones do not give its logits"
        undo.pop_all()
    return None


def _open_head(engine: Engine) -> str | None:
    head = Head.of(engine.model.get_output_embeddings(), engine.config)
    work = next(padded_passes(_branching_batch(engine), 1))
    for gain in (1, 64):  # a soft cap shows only on large logits
        with engine.intercepting_head(lambda hidden, gain=gain: hidden * gain) as seen:  # type: ignore[misc]
            expected = engine.forward(work).logits
        if len(seen) != 1 or _differs(engine, head(seen[0] * gain), expected):
            return "its output head is of an unknown kind"
    engine.head = head
    return None


def _open_packing(engine: Engine) -> str | None:
    config, base = engine.config, engine.base
    kinds = set(getattr(config, "layer_types", None) or ())
    if is_recurrent(base):
        return "it has recurrent or convolutional layers"
    if not getattr(base, "_supports_attention_backend", False):
        return "its attention cannot be replaced"
    problem, windows = _compare_packed(engine)
    if problem is None:
        engine.packs, window = True, getattr(config, "sliding_window", None)
        sliding = sum(kind == "sliding_attention" for kind in config.layer_types) if kinds else len(windows)
        if window and sum(seen is not None for seen in windows) < sliding:  # it keeps its window in its mask alone
            engine.packs_up_to = window
    return problem


def _compare_packed(engine: Engine) -> tuple[str | None, list[int | None]]:
    batch = _branching_batch(engine)
    work = next(tree_passes(batch, 10**6))
    alone = [next(padded_passes({index: batch[index]}, 1)) for index in work.sequences]
    expected = torch.cat([engine.forward(single).logits[0, :-1] for single in alone])
    tree = engine.tree(work)
    found = engine.forward(work, tree).logits[0, work.predictor.to(engine.device)]
    if len(tree.windows_seen) < engine.config.num_hidden_layers or _differs(engine, found, expected):
        return "a packed row does not give the logits of separate rows", tree.windows_seen
    return None, tree.windows_seen


def _open_decoding(engine: Engine) -> str | None:
    """Decode three prompts, whose rows branch, change places and end."""
    batch = _branching_batch(engine)
    rows = sorted(tuple(batch[index].ids[:9].tolist()) for index in (0, 2, 3))
    found, sequences = [], list(rows)
    with closing(Decoder(engine, rows, [3] * 3, 3)) as decoder, decoding_weights(engine.model, engine.device):
        found.append(decoder.prefill(10**6))
        for parents in ([0, 0, 1, 2], [3, 3, 1, 0], [1, 2]):
            tokens = batch[4].ids[: len(parents)].tolist()
            rows = [(*rows[parent], token) for parent, token in zip(parents, tokens, strict=True)]
            found.append(decoder.step(parents, tokens))
            sequences += rows
    (work,) = padded_passes({index: Tokens.of(ids, [0]) for index, ids in enumerate(sequences)}, 10**6)
    expected = engine.forward(work).logits.flatten(0, 1)[work.predictor.to(engine.device)]
    if _differs(engine, torch.cat(found)[work.sequences], expected):
        return "decoding from shared keys and values does not give its own logits"
    engine.decodes = True
    return None


def open_static_decoding(engine: Engine) -> str | None:
    """The same comparison, with fixed shapes and on CUDA with graphs."""
    engine.static_decoding = True
    return _open_decoding(engine)


def open_flex(engine: Engine) -> str | None:
    """Compare FlexAttention with the block-by-block path: in the model, and on a tree of several blocks."""
    engine.flex = True
    if problem := _compare_packed(engine)[0]:
        return problem
    stem, generator = list(range(300)), torch.Generator().manual_seed(0)
    work = next(tree_passes({index: Tokens.of(stem, [index] * 150) for index in range(3)}, 10**6))
    size = getattr(engine.config, "head_dim", None) or engine.config.hidden_size // engine.config.num_attention_heads
    backward, results = engine.device.type == "cuda", []  # on a CPU, FlexAttention has no backward
    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        inputs = torch.randn(3, 1, 2, work.ids.shape[1], size, generator=generator).to(engine.device)
        for engine.flex in (False, True):
            query, key, value = inputs.requires_grad_(backward)
            output = attention.tree_attention(engine.model, query, key, value, None, tree=engine.tree(work))[0]
            results.append([output, *(torch.autograd.grad(output.square().sum(), inputs) if backward else ())])
    same = all(torch.allclose(a, b, rtol=2e-2, atol=2e-2) for a, b in zip(*results, strict=True))
    return None if same else "its results differ"


def _length_dependent_beyond(config: Any) -> float:
    """The length past which a row's result depends on the longest row beside it, or on a mask that we do not build."""
    limits = [getattr(config, "attention_chunk_size", None) or math.inf]
    # A dynamic RoPE changes only past the model's own limit, which no row may pass.
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min(limits)
