"""A whole decoding step in one call to C, for models in Llama's or Qwen3.5's layout on a CPU."""

from ctypes import Array, Structure, byref, c_float, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from litpolicy.lm.kernels.attention.decode import DecodingStep
from litpolicy.runtime.machine.c_code import UnsuitedError, address, fields, has_compiler

from .cpu_products import Linear, library, without_zeros
from .layout import HYBRID, LANES, LlamaBlock, base_of, delta_inputs, has_llama_layout, is_worth_compiling, llama_blocks

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class _Norm(Structure):
    _fields_ = fields(c_void_p, "weight") + fields(c_float, "epsilon")


class _Delta(Structure):
    _fields_ = (
        *fields(Linear, "mixed z b a"),
        *fields(c_void_p, "convolution log_rate bias"),
        *fields(_Norm, "norm"),
        *fields(c_int64, "key_heads heads key_size value_size history"),
    )


class _Block(Structure):
    _fields_ = (
        *fields(_Norm, "attention_norm query_norm key_norm mlp_norm"),
        *fields(Linear, "query key value output gate up down"),
        *fields(c_float, "scale"),
        *fields(_Delta, "delta"),
    )

    def linears(self) -> list[Linear]:
        """List its linear layers. Those that it lacks have sizes of 0."""
        mixing = self.query, self.key, self.value, self.delta.mixed, self.delta.z, self.delta.b, self.delta.a
        return [*mixing, self.output, self.gate, self.up, self.down]


class _Step(Structure):
    _fields_ = (
        *fields(c_int64, "rows head_size rotated stem rest own"),
        *fields(c_void_p, "column prompt prompt_length cos sin hidden logits"),
        *fields(c_void_p, "normed narrow queries keys values attended gate up scores panels narrow_panels"),
    )


def is_expected(config: "PreTrainedConfig") -> bool:
    """Guess, before any weights are loaded, whether a model in fp32 will decode with the compiled step."""
    return is_worth_compiling(config) and has_llama_layout(config) and has_compiler()


class CpuStep:
    """Decodes from a model's weights where they lie. It is good until they, or their adapter, next change.

    Args:
        room: The bytes that it may take for shorter copies of the frozen weights.
    """

    def __init__(self, model: Any, room: float) -> None:
        layers = llama_blocks(model)
        self._room = room
        self._decoder = model.get_decoder()
        self._is_hybrid = model.config.get_text_config().model_type == HYBRID
        attentions = [layer.self_attn for layer in self._decoder.layers if hasattr(layer, "self_attn")]
        sizes = [layer.head_dim for layer in attentions] + [one.delta.head_v_dim for one in layers if one.delta]
        if not attentions or any(size % LANES for size in sizes):
            raise UnsuitedError(f"the size of its heads is no multiple of {LANES}, or it has no attention")
        self._head_size = sizes[0]
        self._group = attentions[0].num_key_value_groups
        self._kept: list[Tensor] = []  # whatever C has the address of
        blocks = [self._block(layer) for layer in layers]
        self._blocks = (_Block * len(blocks))(*blocks)
        self._last_norm = self._norm(self._decoder.norm)
        self._head = self._linear(model.get_output_embeddings())
        linears = [linear for block in blocks for linear in block.linears()]
        self._widest = max(max(linear.inputs, linear.outputs) for linear in linears)
        self._widest_rank = max(linear.rank for linear in (*linears, self._head))
        self._library = library()

    def __call__(self, ids: Tensor, positions: Tensor, step: DecodingStep) -> Tensor:
        """Compute the logits after one more token in each row, and store its keys and values."""
        rows = len(ids)
        threads = torch.get_num_threads()
        first = step.layers[0]
        stem, rest, own = (pair[0].shape[-2] for pair in (first.stem, first.rest, first.own))
        hidden = self._decoder.embed_tokens(ids)
        places = positions.expand(3, 1, rows) if self._is_hybrid else positions[None]  # it has three axes, for pictures
        cos, sin = self._decoder.rotary_emb(hidden, places)
        logits: Tensor = hidden.new_empty(rows, self._head.outputs)
        prompts = step.cell_of_row // step.row_of_cell.shape[1]
        given = [part.contiguous() for part in (step.column, prompts, step.prompt_length, cos, sin, hidden, logits)]
        room = list(hidden.new_empty(8, rows, max(self._widest, self._widest_rank)))
        room.append(hidden.new_empty(threads, self._group, stem + rest + own))
        room += [hidden.new_empty(rows + LANES, width) for width in (self._widest, self._widest_rank)]
        described = _Step(rows, self._head_size, cos.shape[-1], stem, rest, own, *map(address, given + room))
        caches = self._caches(step)
        depth = c_int64(len(self._blocks))
        self._library.decode_step(
            self._blocks, caches, depth, byref(self._last_norm), byref(self._head), byref(described), threads
        )
        return logits

    def _caches(self, step: DecodingStep) -> Array[c_void_p]:
        """List each block's `Cache`: its keys and values, or else the states that the step is to overwrite."""
        step.states[:] = [state.contiguous() for state in step.states]
        layers, states = iter(step.layers), iter(step.states)
        stores: list[int | None] = []
        for block in self._blocks:
            if block.delta.heads:
                stores += [*[None] * 6, address(next(states)), address(next(states))]
            else:
                layer = next(layers)
                stores += [*map(address, (*layer.stem, *layer.rest, *layer.own)), None, None]
        return (c_void_p * len(stores))(*stores)

    def _block(self, block: LlamaBlock) -> _Block:
        norms = block.attention_norm, block.query_norm, block.key_norm, block.mlp_norm
        linears = block.query, block.key, block.value, block.output, block.gate, block.up, block.down
        return _Block(*map(self._norm, norms), *map(self._linear, linears), block.scale, self._delta(block.delta))

    def _delta(self, layer: Any) -> _Delta:
        if layer is None:
            return _Delta()
        weights = map(self._keep, (layer.conv1d.weight, layer.A_log, layer.dt_bias))
        norm = _Norm(self._keep(layer.norm.weight), layer.norm.variance_epsilon)
        sizes = layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, layer.conv_kernel_size - 1
        return _Delta(*map(self._linear, delta_inputs(layer)), *weights, norm, *sizes)

    def _norm(self, layer: Any) -> _Norm:
        if layer is None:
            return _Norm()
        if self._is_hybrid:  # it stores the weight less 1
            return _Norm(self._keep(1 + layer.weight), layer.eps)
        return _Norm(self._keep(layer.weight), layer.variance_epsilon)

    def _linear(self, layer: Any) -> Linear:
        if layer is None:
            return Linear()
        base = base_of(layer)
        outputs, inputs = base.weight.shape
        bias = None if base.bias is None else self._keep(base.bias)
        weight = self._keep(base.weight)
        halves = self._halves(base.weight)
        if base is layer:
            return Linear(weight, bias, None, None, inputs, outputs, 0, halves)
        padding = -layer.r["default"] % LANES
        down = functional.pad(layer.lora_A["default"].weight, (0, 0, 0, padding))
        up = functional.pad(layer.lora_B["default"].weight * layer.scaling["default"], (0, padding))
        return Linear(weight, bias, self._keep(down), self._keep(up), inputs, outputs, len(down), halves)

    def _halves(self, weight: Tensor) -> int | None:
        """Make a copy that is quicker to read, where there is room. The results are the same, bit for bit."""
        is_wanted = not weight.requires_grad and weight.nbytes // 2 <= self._room
        copy = without_zeros(weight.contiguous()) if is_wanted else None
        if copy is None:
            return None
        self._room -= copy.nbytes
        self._kept.append(copy)
        return copy.data_ptr()

    def _keep(self, weight: Tensor) -> int:
        if weight.dtype != torch.float32:
            raise UnsuitedError("its weights are not in fp32")
        self._kept.append(weight.detach().contiguous())
        return address(self._kept[-1])
