"""Enable an engine's fast paths only after comparing each with the model's plain forward."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from litpolicy.runtime.internals.transformers_internals import attention_is_replaceable
from litpolicy.runtime.machine.c_code import UnsuitedError
from litpolicy.runtime.machine.memory import is_out_of_memory
from litpolicy.runtime.machine.products import may_use_tf32
from litpolicy.runtime.messages import log

from .engine import WITHOUT, Engine, FastPath, evaluating
from .hub.loading import embedding_shape
from .hub.lora import is_recurrent
from .kernels.decoding.cpu_products import library
from .kernels.decoding.layout import is_worth_compiling
from .kernels.fused import fuse
from .kernels.head import Head
from .kernels.recurrent import delta_rule
from .kernels.recurrent import layers as recurrent
from .packing import Tokens, padded_passes, tree_passes
from .pictures.features import PictureEncoder
from .pictures.inputs import PACKED_TYPES
from .pictures.picture import Picture
from .sampling.decoders.base import Decoder
from .sampling.decoders.shared_rows import SharedRowDecoder
from .sampling.decoders.static import StaticDecoder
from .sampling.drafts import Draft
from .sampling.prefill import prefill
from .sampling.prefix_cache import PrefixCache
from .sampling.weights import decoding_weights, whole_step

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The relative error of a position's logits that is always put down to rounding.
FP32_TOLERANCE = 5e-4
BF16_TOLERANCE = 0.1
BF16_STEP = 2**-7  # between neighbouring numbers, relative to their size
TF32_STEP = 2**-10
SPREADS = 3  # in those, so is this many times the plain path's own spread
ALL_IN_ONE = 10**6  # a budget of tokens
NEW_TOKENS = 4
CACHED_TOKENS = 1024
PICTURE_SIDE = 128


def self_check(engine: Engine) -> list[str]:
    """Choose the engine's paths. Returns one line for each fast path that stays disabled.

    FlexAttention and CUDA graphs are only switched on here. They are checked on each real shape as it comes.
    """
    check_passes(engine)
    check_decoding(engine)
    return list(engine.disabled.values())


def check_passes(engine: Engine) -> None:
    """Enable the paths that scoring and training need."""
    engine.flex = False
    engine.decodes = False
    engine.compiles = False
    engine.static_decoding = False
    engine.replays = False
    engine.layout.delta_rule_in_c = False
    with _checking(engine) as check:
        _attempt(engine, "fused", check.fused_layers)
        _attempt(engine, "head", check.head)
        _attempt(engine, "packs", check.packing)
        if engine.packs and engine.pictures is not None and engine.pictures.is_expected:
            _attempt(engine, "packs_pictures", check.packing_pictures)
        engine.end_pass()
    engine.flex = engine.device.type == "cuda" and engine.packs and "flex" not in engine.disabled
    # Past these, a row's result depends on the rows beside it, or on a mask that we do not build. A dynamic RoPE
    # changes only past the model's own limit, which no row may pass.
    chunk = getattr(engine.config, "attention_chunk_size", None) or math.inf
    engine.packs_up_to = min(engine.packs_up_to, engine.switching_point, chunk)
    engine.plain()


def check_decoding(engine: Engine) -> None:
    """Enable the paths that write answers, unless that has been tried. A run that writes none need not."""
    if not engine.packs or engine.decodes or "decodes" in engine.disabled:
        return
    flex = engine.flex
    engine.flex = False  # it would be compiled for these small shapes
    with _checking(engine) as check:
        if _can_compile_c(engine):
            _attempt(engine, "compiles", check.decoding_in_c)
        if not engine.compiles:
            _attempt(engine, "decodes", check.decoding)
        if engine.decodes and engine.device.type == "cuda" and "static_decoding" not in engine.disabled:
            _attempt(engine, "static_decoding", check.static_decoding)
        if _can_compile_triton(engine):
            _attempt(engine, "compiles", check.decoding_in_triton)
    engine.static_cache.clear()
    engine.flex = flex
    engine.replays = engine.static_decoding and "replays" not in engine.disabled
    engine.plain()


def _can_compile_c(engine: Engine) -> bool:
    if engine.device.type != "cpu" or not engine.is_in_fp32 or not _may_compile(engine):
        return False
    return _builds(library, WITHOUT["compiles"].format(engine.config.model_type))


def _builds(build: Callable[[], object], otherwise: str) -> bool:
    """Build some C code. A machine without a compiler needs no warning."""
    try:
        build()
    except UnsuitedError as reason:
        log.info(f"{otherwise}: {reason}.")
        return False
    return True


def _can_compile_triton(engine: Engine) -> bool:
    return engine.static_decoding and _may_compile(engine) and importlib.util.find_spec("triton") is not None


def _may_compile(engine: Engine) -> bool:
    return "compiles" not in engine.disabled and is_worth_compiling(engine.config)


def _use_compiled_code(engine: Engine) -> None:
    """Switch it on, for whole steps if the model has one."""
    engine.compiles = True
    try:
        whole_step(engine)
        engine.compiles_whole_steps = True
    except UnsuitedError as reason:
        engine.compiles_whole_steps = False
        log.info(f"This {engine.config.model_type} model decodes layer by layer, not in one compiled step: {reason}.")


@contextmanager
def _checking(engine: Engine) -> Iterator["_Check"]:
    # LoRA's factors cast their own input. A bias or a layer that is trained in fp32 within a bf16 base needs autocast.
    own = [weight for name, weight in engine.model.named_parameters() if "lora_" not in name]
    trains_in_fp32 = any(weight.requires_grad and weight.dtype == torch.float32 for weight in own)
    is_mixed = trains_in_fp32 and any(weight.dtype == torch.bfloat16 for weight in own)
    autocast = torch.autocast(engine.device.type, torch.bfloat16, enabled=is_mixed, cache_enabled=False)
    with evaluating(engine.model), torch.no_grad(), autocast:
        yield _Check(engine)


def check_continuing(engine: Engine) -> None:
    """Enable the path that only episodes need, unless that has been tried."""
    if engine.decodes and not engine.continues and "continues" not in engine.disabled:
        with _checking(engine) as check:
            _attempt(engine, "continues", check.continuing)


def _attempt(engine: Engine, path: FastPath, open_path: Callable[[], str | None]) -> None:
    try:
        problem: object = open_path()
    except Exception as error:  # whatever a model makes of input that it was not written for
        if is_out_of_memory(error):
            raise
        problem = error
    if problem is not None:
        engine.disable(path, problem)


class _Check:
    """Each public method enables one path, and returns what is wrong with it, if anything."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.batch = _branching_batch(engine)
        self.tolerance = FP32_TOLERANCE
        if not engine.is_in_fp32:
            self.tolerance = max(BF16_TOLERANCE, SPREADS * self._spread(BF16_STEP))
        elif may_use_tf32(engine.device):
            self.tolerance = max(BF16_TOLERANCE * TF32_STEP / BF16_STEP, SPREADS * self._spread(TF32_STEP))

    def fused_layers(self) -> str | None:
        inputs = next(padded_passes(self.batch, 1))
        expected = self.engine.forward(inputs).logits
        for layers in self.engine.layer_groups():
            self.engine.fused += fuse(self.engine.model, layers, is_sharded=bool(self.engine.sharded_units))
        if self._differs(self.engine.forward(inputs).logits, expected):
            return "fused ones do not give its logits"
        return None

    def head(self) -> str | None:
        engine = self.engine
        head = Head.of(engine.model.get_output_embeddings(), engine.config)
        inputs = next(padded_passes(self.batch, 1))
        for gain in (1, 64):  # a soft cap shows only on large logits
            with engine.intercepting_head(partial(torch.mul, other=gain)) as seen:
                expected = engine.forward(inputs).logits
            if len(seen) != 1 or self._differs(head(seen[0] * gain), expected):
                return "its output head is of an unknown kind"
        engine.head = head
        return None

    def packing(self) -> str | None:
        engine = self.engine
        config = self.engine.config
        mixers = recurrent.mixers(engine.base.get_decoder())
        if is_recurrent(engine.base) and not mixers:
            return "it has recurrent layers of an unknown kind"
        if not (mixers or attention_is_replaceable(engine.base)):  # hybrids do not say, so their calls are counted
            return "its attention cannot be replaced"
        for layer in mixers:
            recurrent.follow_layout(layer, engine.layout)
        if any(map(recurrent.has_delta_rule, mixers)) and engine.device.type == "cpu" and is_worth_compiling(config):
            engine.layout.delta_rule_in_c = _builds(delta_rule.library, "Recurrent layers run on torch's slower scan")
        inputs = next(tree_passes(self.batch, ALL_IN_ONE))
        (rows,) = padded_passes(self.batch, ALL_IN_ONE)
        logits = dict(zip(rows.sequences, engine.forward(rows).logits, strict=True))
        expected = torch.cat([logits[index][: self.batch[index].count] for index in inputs.sequences])
        tree = engine.tree(inputs)
        found = engine.forward(inputs, tree).logits[0, inputs.predictor.to(engine.device)]
        windows = tree.windows_seen
        # Counted, since in bf16 a layer that has missed the tree could pass for rounding.
        if tree.mixing_calls < sum(map(recurrent.mixing_calls, mixers)):
            return "it has recurrent layers of an unknown kind"
        if len(windows) + len(mixers) < _mixing_layers(config) or self._differs(found, expected):
            return "a packed row does not give the logits of separate rows"
        engine.packs = True
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None)
        sliding = sum(kind == "sliding_attention" for kind in kinds) if kinds else len(windows)
        if window and sum(seen is not None for seen in windows) < sliding:  # it keeps its window in its mask alone
            engine.packs_up_to = window
        return None

    def packing_pictures(self) -> str | None:
        """Run a small picture with a text after it, beside a branch that has none."""
        engine = self.engine
        own = engine.pictures
        assert own is not None
        config = engine.base.config
        if config.model_type not in PACKED_TYPES:
            return "no faster way is known for it"
        side = min(PICTURE_SIDE, getattr(config.vision_config, "image_size", PICTURE_SIDE))
        processor = own.processor.resized(side)
        picture = Picture.read(
            Image.fromarray(np.random.default_rng(0).integers(256, size=(side, 2 * side, 3), dtype="u1"))
        )
        shown = processor.tokens(picture)
        text = self.batch[0].ids.tolist()
        batch = {0: Tokens.of(text[:4] + shown, text[4:]), 1: Tokens.of(text[:4], text[4:])}
        (inputs,) = tree_passes(batch, ALL_IN_ONE)
        (rows,) = padded_passes(batch, ALL_IN_ONE)
        engine.pictures = PictureEncoder(processor)
        try:
            found = engine.forward(inputs).logits[0, inputs.predictor.to(engine.device)].chunk(2)
            expected = engine.forward(rows).logits.flatten(0, 1)[rows.predictor.to(engine.device)].chunk(2)
        finally:
            engine.pictures = own
        if any(
            self._differs(found[inputs.sequences.index(index)], expected[rows.sequences.index(index)])
            for index in batch
        ):
            return "a packed row with a picture does not give its own logits"
        engine.packs_pictures = True
        return None

    def decoding(self) -> str | None:
        self.engine.decodes = True
        return self._decode(SharedRowDecoder(self.engine, NEW_TOKENS, CACHED_TOKENS, ALL_IN_ONE))

    def decoding_in_c(self) -> str | None:
        _use_compiled_code(self.engine)
        return self.decoding()

    def decoding_in_triton(self) -> str | None:
        _use_compiled_code(self.engine)
        return self.static_decoding()

    def continuing(self) -> str | None:
        """Run prompts that go on from cached ones, or leave them midway. The second time, recurrent states are kept."""
        prompts = self._prompts()
        later = sorted([(*prompts[0], *prompts[1][:3]), (*prompts[1][:6], *prompts[2][:2]), prompts[2]])
        cache = PrefixCache(ALL_IN_ONE, ALL_IN_ONE)
        prefill(self.engine, prompts, ALL_IN_ONE, cache)
        self.engine.continues = True
        logits = [prefill(self.engine, later, ALL_IN_ONE, cache).logits for _ in range(2)]
        return self._compare_decoded(torch.cat(logits), later * 2)

    def static_decoding(self) -> str | None:
        if self.engine.state_bytes:
            return "it has recurrent layers"
        self.engine.static_decoding = True
        return self._decode(StaticDecoder(self.engine, NEW_TOKENS, CACHED_TOKENS, ALL_IN_ONE))

    def _decode(self, decoder: Decoder) -> str | None:
        """Decode answers that branch, end and change places, while others join them and shorten the stem."""
        a, b, c, d = (self.batch[index].ids.tolist() for index in range(4))
        x, y, z = self.batch[4].ids[:3].tolist()
        asked = [(a[:11], [x, y]), (a[:11], [x, z, y]), (b[:10], [y]), (c[:9], [z, x]), (c[:9], [y]), (d, [x])]
        scripts = {Draft(tuple(prompt), np.zeros(NEW_TOKENS)): script for prompt, script in asked}
        drafts = list(scripts)
        found = []
        sequences = []

        def note(logits: Tensor, row_of: dict[Draft, int]) -> None:
            for draft, row in row_of.items():
                found.append(logits[row].clone())
                sequences.append((*draft.prompt, *draft.ids))
                draft.is_finished = draft.ids == scripts[draft]
                draft.ids = scripts[draft][: len(draft.ids) + 1]

        with closing(decoder), decoding_weights(self.engine), torch.inference_mode():
            for joining in (drafts[:3], drafts[3:], []):
                if joining:
                    note(*decoder.admit(joining, rows=5))
                note(*decoder.step([draft for draft in drafts if draft.ids and not draft.is_finished]))
        return self._compare_decoded(torch.stack(found), sequences)

    def _prompts(self) -> list[tuple[int, ...]]:
        return sorted(tuple(self.batch[index].ids[:9].tolist()) for index in (0, 2, 3))

    def _compare_decoded(self, found: Tensor, sequences: list[tuple[int, ...]]) -> str | None:
        (inputs,) = padded_passes({index: Tokens.of(ids, [0]) for index, ids in enumerate(sequences)}, ALL_IN_ONE)
        expected = self.engine.forward(inputs).logits.flatten(0, 1)[inputs.predictor.to(self.engine.device)]
        if self._differs(found[inputs.sequences], expected):
            return "decoding from shared keys and values does not give its own logits"
        return None

    def _differs(self, found: Tensor, expected: Tensor) -> bool:
        return not _largest_error(found, expected) <= self.tolerance

    def _spread(self, step: float) -> float:
        """Measure how far the plain path is from itself, once nudged embeddings make every later rounding fall anew."""

        def nudge(layer: torch.nn.Module, arguments: object, embedded: Tensor) -> Tensor:
            noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).to(embedded.device)
            return (embedded * (1 + noise * step / 2)).to(embedded.dtype)

        (inputs,) = padded_passes(self.batch, ALL_IN_ONE)
        real = inputs.predictor.to(self.engine.device)
        plain = self.engine.forward(inputs).logits.flatten(0, 1)[real]
        with self.engine.model.get_input_embeddings().register_forward_hook(nudge):
            nudged = self.engine.forward(inputs).logits.flatten(0, 1)[real]
        return _largest_error(nudged, plain)


def _mixing_layers(config: "PreTrainedConfig") -> int:
    """Count the layers that mix tokens. Some hybrids have layers that are only an MLP."""
    kinds = getattr(config, "layer_types", None) or ()
    return int(config.num_hidden_layers) - sum(kind in ("mlp", "moe") for kind in kinds)


def _branching_batch(engine: Engine) -> dict[int, Tokens]:
    """Make a batch of two roots, one with branches at two depths, and a sequence that is another's prefix."""
    vocabulary, _ = embedding_shape(engine.model)
    a, b, c, d = torch.randint(min(vocabulary, 2000), (4, 9), generator=torch.Generator().manual_seed(0)).tolist()
    sequences = [a + b, a + c, a[:4] + d, a[:7], d + a[:3]]
    return {index: Tokens.of(ids[:1], ids[1:]) for index, ids in enumerate(sequences)}


def _largest_error(found: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any position's logits. Shifting all of them changes no probability."""
    found = found.float() - found.float().mean(-1, keepdim=True)
    expected = expected.float() - expected.float().mean(-1, keepdim=True)
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max())
