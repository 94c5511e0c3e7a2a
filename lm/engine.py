"""One way from token sequences to log-probabilities, for every algorithm and every causal LM."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from litpolicy.errors import brief
from litpolicy.runtime.internals.transformers_internals import attention_of, set_attention
from litpolicy.runtime.types import Json

from .kernels.attention import decode as decode_attention
from .kernels.attention import tree as tree_attention
from .kernels.attention.flex import FlexError
from .kernels.attention.static_cache import StaticCache
from .kernels.experts.stacks import expert_layers
from .kernels.head import Head, score_targets
from .kernels.long_rope import switching_by_row, switching_point
from .kernels.recomputing import recomputing
from .kernels.recurrent.layers import RecurrentLayout
from .kernels.structure import blocks
from .packing import Pass, Tokens, bundled_passes, padded_passes, tree_passes
from .pictures import inputs as picture_inputs
from .pictures.features import PictureEncoder
from .pictures.picture import FIRST_PICTURE_TOKEN
from .pictures.towers import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SMALL_PASS = 340  # tokens in a pass, below which a CPU no longer multiplies at its full rate

FastPath = Literal[
    "fused", "head", "packs", "packs_pictures", "flex", "decodes", "compiles", "continues", "static_decoding", "replays"
]
WITHOUT: dict[FastPath, str] = {  # what a run says when one is disabled
    "fused": "This {} model keeps its own norms and activations, which are slower",
    "head": "This {} model computes its full logits, which takes more memory",
    "packs": "This {} model runs on padded rows and `generate`, without sharing prefixes",
    "packs_pictures": "This {} model takes pictures through its own forward, once for each sequence, which is slower",
    "flex": "FlexAttention is not used, and attention runs block by block",
    "decodes": "This {} model answers through `generate`, which is slower",
    "compiles": "This {} model decodes without compiled code, which is slower",
    "continues": "This {} model reads an episode's whole history again at every turn",
    "static_decoding": "Decoding waits for the device at every token, and is not replayed as CUDA graphs",
    "replays": "Decoding is not replayed as CUDA graphs",
}
NEEDED_BY: dict[FastPath, tuple[FastPath, ...]] = {
    "packs": ("packs_pictures", "flex", "decodes"),
    "decodes": ("compiles", "static_decoding", "continues"),
    "static_decoding": ("replays", "compiles"),
}


@dataclass(frozen=True)
class Scores:
    """One entry for each target of a pass."""

    log_probs: Tensor  # (targets,)
    entropy: Tensor  # (targets,), without a gradient; 0 unless asked for
    is_top: Tensor  # (targets,): whether the target is the likeliest token
    hidden: Tensor  # (targets, width): the state that predicts each target
    router_loss: Tensor | None  # a mixture of experts' balancing loss over the pass, if asked for


class Engine:
    """Runs a stock transformers model. It starts on the plain path; `self_check` enables each fast one that it proves.

    Args:
        sharded_units: The parts of a sharded model that are gathered together, with the whole model last.
        dtype: What a sharded model's weights are gathered in.

    Attributes:
        may_copy_weights: Whether decoding may make copies of the weights in a form that suits it.
        layout: What its recurrent layers are running on.
        state_bytes: What those layers keep for one row while decoding.
        fused: The layers that have been given a faster forward.
        packs: Whether passes are prefix trees.
        pictures: What encodes pictures for it, if it is to be given any.
        packs_pictures: Whether sequences with pictures are in those trees too.
        flex: Whether their attention is FlexAttention.
        packs_up_to: Longer sequences run by themselves, because the model changes its behaviour with length.
        switching_point: The length past which a LongRoPE changes its angles.
        head: The chunked head, or None where only the model's own full logits are right.
        decodes: Whether answers are written with our own cache, not with `generate`.
        compiles: Whether decoding uses our own kernels: C on a CPU, and Triton on a GPU.
        compiles_whole_steps: Whether they do a whole step, and not just a CPU's products or a GPU's attention.
        compiled_step: That step, for the length of a rollout.
        continues: Whether an episode's next turn starts from the keys and values of its last.
        static_decoding: Whether its steps have fixed shapes, and never wait for the device.
        replays: Whether those steps are replayed as CUDA graphs.
        disabled: The fast paths that have failed, each with its warning.
    """

    def __init__(
        self, model: "PreTrainedModel", sharded_units: Sequence[Any] = (), dtype: torch.dtype | None = None
    ) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(tree_attention.NAME, tree_attention.tree_attention)
        AttentionInterface.register(decode_attention.NAME, decode_attention.decode_attention)
        self.model = model
        self.config = model.config.get_text_config()
        self.sharded_units = sharded_units
        self._gathered_dtype = dtype or torch.float32
        self.may_copy_weights = True
        self.layout = RecurrentLayout()
        self.state_bytes = 0
        self.packs = False
        self.pictures: PictureEncoder | None = None
        self.packs_pictures = False
        self.flex = False
        self.packs_up_to = math.inf
        self.switching_point = switching_point(self.config)
        self.decodes = False
        self.compiles = False
        self.compiles_whole_steps = False
        self.compiled_step: Callable[[Tensor, Tensor, decode_attention.DecodingStep], Tensor] | None = None
        self.continues = False
        self.static_decoding = False
        self.replays = False
        self.head: Head | None = None
        self.fused: list[torch.nn.Module] = []
        self.disabled: dict[FastPath, str] = {}
        self.static_cache = StaticCache()
        self._flex_proven: dict[int | None, set[Hashable]] = {}
        self._has_experts = bool(expert_layers(model))  # each gets few of a pass's tokens, so passes should be full
        self._own_attention = attention_of(self.config)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        device: torch.device = next(self.model.parameters()).device
        return device

    @property
    def is_in_fp32(self) -> bool:
        """Whether no weight is rounded to a shorter float."""
        floats = {weight.dtype for weight in self.model.parameters() if weight.is_floating_point()}
        return floats | {self._gathered_dtype} == {torch.float32}

    @property
    def uses_triton(self) -> bool:
        """Whether the compiled code that it decodes with is that for a GPU."""
        return self.compiles and self.device.type == "cuda"

    @property
    def base(self) -> "PreTrainedModel":
        """The transformers model, within any PEFT wrapper."""
        return unwrapped(self.model)

    def layer_groups(self) -> Iterator[list[torch.nn.Module]]:
        """Yield all of the model's layers, in groups whose weights are whole until the next is asked for."""
        seen: set[torch.nn.Module] = set()
        for unit in self.sharded_units:
            unit.unshard()
            yield [layer for layer in unit.modules() if layer not in seen]
            unit.reshard()
            seen.update(unit.modules())
        if not self.sharded_units:
            yield list(self.model.modules())

    def end_pass(self) -> None:
        """Let go of a sharded model's embeddings and head, unless a backward pass is to. They would go stale."""
        if self.sharded_units and not torch.is_grad_enabled():
            self.sharded_units[-1].reshard()

    def disable(self, path: FastPath, problem: object) -> None:
        """Stop using a fast path, and those that need it, for the rest of the run."""
        reason = brief(problem, 100) or type(problem).__name__
        self.disable_as(path, f"{WITHOUT[path].format(self.config.model_type)}: {reason}.")

    def disable_as(self, path: FastPath, warning: str) -> None:
        """Disable a fast path with a given warning, such as that of another process."""
        self.disabled[path] = warning
        self._turn_off(path)

    def _turn_off(self, path: FastPath) -> None:
        if path == "fused":
            while self.fused:
                del self.fused.pop().forward
        elif path == "head":
            self.head = None
        else:
            setattr(self, path, False)
        if path == "replays":
            self.static_cache.graphs.clear()
        elif path in ("static_decoding", "compiles"):
            self.static_cache.clear()
        for dependant in NEEDED_BY.get(path, ()):
            self._turn_off(dependant)

    def passes(self, batch: Sequence[Tokens], budget: int) -> list[Pass]:
        """Cut a batch into passes of at most `budget` tokens. A sequence without a target is in none."""
        useful = {index: tokens for index, tokens in enumerate(batch) if tokens.count}
        long = {index: tokens for index, tokens in useful.items() if len(tokens.ids) > self.packs_up_to}
        short = {index: tokens for index, tokens in useful.items() if index not in long}
        packed = {index: tokens for index, tokens in short.items() if self._can_pack(tokens)}
        padded = {index: tokens for index, tokens in short.items() if index not in packed}
        layout = smallest_passes if self.device.type == "cpu" and not self._has_experts else tree_passes
        return [*layout(packed, budget), *padded_passes(padded, budget), *padded_passes(long, 1)]

    def bundled_passes(self, batch: Sequence[Tokens], bundles: Sequence[Sequence[int]], budget: int) -> list[Pass]:
        """Cut a batch into passes without parting any bundle of sequences, such as the forks of an episode."""
        long = [bundle for bundle in bundles if any(len(batch[index].ids) > self.packs_up_to for index in bundle)]
        short = [bundle for bundle in bundles if bundle not in long]
        padded = [bundle for bundle in short if not all(self._can_pack(batch[index]) for index in bundle)]
        packed = [bundle for bundle in short if bundle not in padded]
        return [
            *bundled_passes(batch, packed, budget, packed=True),
            *bundled_passes(batch, padded, budget, packed=False),
            *bundled_passes(batch, long, 1, packed=False),
        ]

    def _can_pack(self, tokens: Tokens) -> bool:
        return self.packs_pictures if tokens.pictures else self.packs

    def can_decode(self, prompt: Sequence[int], new_tokens: int) -> bool:
        """Whether our decoders can answer a prompt. If not, `generate` must."""
        is_packed = self.packs_pictures or max(prompt, default=0) < FIRST_PICTURE_TOKEN
        return self.decodes and is_packed and len(prompt) + new_tokens <= self.packs_up_to

    def position_after(self, prompt: Sequence[int]) -> int:
        """Return the position of an answer's first token."""
        if self.pictures is None or not self._has_3d_positions:
            return len(prompt)
        return picture_inputs.position_after(self.base, self.pictures.processor, prompt)

    @property
    def _has_3d_positions(self) -> bool:
        return hasattr(self.base.base_model, "get_rope_index")

    def score(
        self, inputs: Pass, *, temperature: float = 1.0, entropy: bool = False, router_loss: bool = False
    ) -> Scores:
        """Compute the log-probability of each target of a pass.

        With gradient checkpointing, call backward before running the model in any other way.
        """
        extra: Json = {}
        if hasattr(self.config, "output_router_logits"):
            extra["output_router_logits"] = router_loss
        head: Callable[[Tensor], Tensor]
        if self.head is None:
            output = self.forward(inputs, output_hidden_states=True, **extra)
            head = Tensor.float
            states = output.logits
            hidden = output.hidden_states[-1]
        else:
            with self.intercepting_head(_first_position) as seen:
                output = self.forward(inputs, **extra)
            head = self.head
            states = seen[0]
            hidden = seen[0]
        predictor = inputs.predictor.to(states.device)
        target = inputs.target.to(states.device)
        log_probs, entropies, is_top = score_targets(
            head,
            states.flatten(0, -2),
            predictor,
            target,
            vocabulary=output.logits.shape[-1],
            temperature=temperature,
            entropy=entropy,
            allowed=None if inputs.allowed is None else inputs.allowed.on(states.device),
        )
        self.end_pass()
        return Scores(
            log_probs, entropies, is_top, hidden.flatten(0, -2)[predictor], output.aux_loss if router_loss else None
        )

    def hidden(self, inputs: Pass) -> Tensor:
        """Compute `score`'s hidden states alone, without the cost of the head."""
        if self.head is None:
            return self.score(inputs).hidden
        with self.intercepting_head(_first_position) as seen:
            self.forward(inputs)
        self.end_pass()
        return seen[0].flatten(0, -2)[inputs.predictor.to(seen[0].device)]

    def last_states(self, inputs: Pass) -> Tensor:
        """Compute the backbone's output before each target, as a sequence classifier reads it: (targets, width)."""
        seen: list[Tensor] = []
        keeping = self.base.get_decoder().register_forward_hook(lambda _, given, output: seen.append(output[0]))
        with keeping, self.intercepting_head(_first_position) if self.head else nullcontext():
            self.forward(inputs)
        self.end_pass()
        return seen[-1].flatten(0, -2)[inputs.predictor.to(seen[-1].device)]

    def forward(self, inputs: Pass, tree: tree_attention.Tree | None = None, **options: object) -> Any:
        """Call the model's own forward on a pass, and return its output."""
        with picture_inputs.reaching_the_tower(self.base) if self.sharded_units else nullcontext():
            if inputs.mask is None:
                return self._forward_tree(inputs, tree or self.tree(inputs), options)
            mask = inputs.mask.to(self.device)
            with switching_by_row(self.base, mask, self.switching_point), self.stock_inputs(inputs.ids) as given:
                model = self.plain()
                with self._recomputing(inputs):
                    return model(**given, attention_mask=mask, use_cache=False, **options)

    def _recomputing(self, inputs: Pass) -> AbstractContextManager[None]:
        """Have the pass's share of the blocks computed again in backward, with the attention that is set now."""
        if not (inputs.recomputed_blocks and torch.is_grad_enabled()):
            return nullcontext()
        chosen = list(blocks(self.base.get_decoder()).values())[: inputs.recomputed_blocks]
        return recomputing(chosen, partial(self._running_as, attention_of(self.config), self.layout.current))

    @contextmanager
    def _running_as(self, attention: Any, layout: Any) -> Iterator[None]:
        before = attention_of(self.config), self.layout.current
        set_attention(self.config, attention)
        self.layout.current = layout
        try:
            yield
        finally:
            set_attention(self.config, before[0])
            self.layout.current = before[1]

    def stock_inputs(self, ids: Tensor) -> AbstractContextManager[Json]:
        """Yield rows of tokens, with any pictures, as the model's own forward and `generate` take them."""
        if self.pictures is None or ids.max() < FIRST_PICTURE_TOKEN:
            return nullcontext({"input_ids": ids.to(self.device)})
        return picture_inputs.stock_inputs(self.base, self.pictures.processor, ids, self.device)

    def _forward_tree(self, inputs: Pass, tree: tree_attention.Tree, options: Json) -> Any:
        ids = inputs.ids.masked_fill(inputs.ids >= FIRST_PICTURE_TOKEN, 0).to(self.device)
        positions = tree.depth[None]
        fresh = None if tree.past is None else tree.past.fresh
        embedding: AbstractContextManager[None] = nullcontext()
        if inputs.pictures:
            assert self.pictures is not None
            embedding = picture_inputs.embedding_pictures(self.base, self.pictures, inputs.ids[0], fresh)
            if self._has_3d_positions:
                layout = inputs.ids[0], tree.depth.cpu(), tree.end.cpu()
                in_3d = picture_inputs.positions_in_3d(self.base, self.pictures.processor, *layout)
                positions = in_3d[:, None].to(self.device)
        if fresh is not None:
            ids = ids[:, fresh]
            positions = positions[..., fresh]
        set_attention(self.config, tree_attention.NAME)
        self.layout.current = tree  # which stays for a backward pass, since that may compute layers again
        try:
            with embedding, self._recomputing(inputs):
                return self.model(input_ids=ids, position_ids=positions, tree=tree, use_cache=False, **options)
        except FlexError as error:
            self.disable("flex", error)
        finally:
            if not torch.is_grad_enabled():
                self.layout.current = None
        tree.start_again_without_flex()  # all of it, since gradient checkpointing must find each layer as it ran
        return self._forward_tree(inputs, tree, options)

    def decode(self, ids: Tensor, positions: Tensor, step: decode_attention.DecodingStep) -> Tensor:
        """Compute the logits after one more token in each row: (rows,) -> (rows, vocabulary)."""
        if self.compiles and self.compiled_step is not None:
            return self.compiled_step(ids, positions, step)
        set_attention(self.config, decode_attention.NAME)
        self.layout.current = step
        try:
            output = self.model(input_ids=ids[:, None], position_ids=positions[:, None], step=step, use_cache=False)
        finally:
            self.layout.current = None
        logits: Tensor = output.logits[:, 0]
        return logits

    def tree(self, inputs: Pass) -> tree_attention.Tree:
        """Move a packed pass's layout to the model's device."""
        assert inputs.depth is not None
        assert inputs.end is not None
        tree = tree_attention.Tree(
            inputs.depth.to(self.device), inputs.end.to(self.device), self.flex, self._flex_proven
        )
        if inputs.pictures and self.base.config.model_type in picture_inputs.BOTH_WAYS_TYPES:
            tree.reach = picture_inputs.reach(inputs.ids[0]).to(self.device)
        if self.sharded_units:
            tree.on_flex_error = partial(self.disable, "flex")
        return tree

    def plain(self) -> "PreTrainedModel":
        """Give the model its own attention back, and return it, to call or save as transformers would."""
        set_attention(self.config, self._own_attention)
        self.layout.current = None
        return self.model

    @contextmanager
    def intercepting_head(self, replace: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """Collect what the model hands to its output layer, and hand that layer something else."""
        seen: list[Tensor] = []

        def hook(layer: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen.append(arguments[0])
            return replace(arguments[0]), *arguments[1:]

        with self.model.get_output_embeddings().register_forward_pre_hook(hook):
            yield seen


def _first_position(hidden: Tensor) -> Tensor:
    """Keep one position for the model's own head, whose logits we do not use."""
    return hidden[..., :1, :]


def smallest_passes(batch: dict[int, Tokens], budget: int) -> list[Pass]:
    """Pack trees for a CPU. Where rows share little, passes of a third the size repeat little, and need less memory."""
    passes = list(tree_passes(batch, budget))
    if budget < 3 * SMALL_PASS:
        return passes
    small = list(tree_passes(batch, budget // 3))
    return small if _tokens(small) <= 1.03 * _tokens(passes) else passes


def _tokens(passes: list[Pass]) -> int:
    return sum(inputs.ids.numel() for inputs in passes)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put a model in eval mode for a while. Every layer gets its own mode back, so checkpointing stays on."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
