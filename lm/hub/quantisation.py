"""A base model in 4 bits, by bitsandbytes: loading it, and turning it back into plain weights."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from litpolicy.errors import UsageError, brief, require
from litpolicy.lm.kernels.experts.stacks import matrix_names
from litpolicy.lm.kernels.four_bits import can_quantise_stack, is_quantised, plain_weight, quantised_stack
from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

BYTES_PER_WEIGHT = 0.516  # 4 bits, and a byte of scale for each 64 weights


def import_bitsandbytes() -> Any:
    """Import bitsandbytes. On some CPUs its import would fetch a kernel from the Hub, which is remote code."""
    require(is_installed(), "4-bit weights need bitsandbytes. Install it with: pip install bitsandbytes")
    if "bitsandbytes" not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with hidden("kernels"):
            importlib.import_module("bitsandbytes")
    return sys.modules["bitsandbytes"]


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Make a package look as if it were not installed, for a while."""
    modules: dict[str, Any] = sys.modules
    before = modules.get(package)
    modules[package] = None
    try:
        yield
    finally:
        del modules[package]
        if before is not None:
            modules[package] = before


def is_installed() -> bool:
    """Whether bitsandbytes is."""
    return sys.modules["bitsandbytes"] is not None if "bitsandbytes" in sys.modules else bool(find_spec("bitsandbytes"))


def is_stored_in_4_bits(config: "PreTrainedConfig", name: str) -> bool:
    """Whether a checkpoint holds NF4 weights. One that is quantised in any other way is refused."""
    for part in (config, config.get_text_config()):
        settings = getattr(part, "quantization_config", None)
        if not settings or settings.get("dequantize"):
            continue
        method = settings.get("quant_method") or "an unnamed method"
        if method == "bitsandbytes":
            if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4":
                return True
            method = f"bitsandbytes, {'fp4' if settings.get('load_in_4bit') else 'int8'}"
        raise UsageError(
            f"model.model_name_or_path: {name} is already quantised ({brief(method, 40)}), and such weights cannot be "
            "trained. Use the bf16 or fp32 model that it was made from, with model.quantization nf4 if need be."
        )
    return False


def loading_options(dtype: torch.dtype, device: torch.device, *, is_stored: bool, rounds_experts: bool) -> Json:
    """Return what `from_pretrained` needs to put 4-bit weights on a device, one layer after another."""
    from transformers import BitsAndBytesConfig

    import_bitsandbytes()
    options: Json = {"device_map": {"": device}}
    if not is_stored:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        if rounds_experts:
            options["quantization_config"].quant_method = _method_with_experts()
    return options


@cache
def _method_with_experts() -> str:
    """Register bitsandbytes' NF4 with the stacked matrices of experts, which it leaves alone, and return its name.

    Each stack is rounded as it is read, so only one is ever in full precision.
    """
    from transformers.core_model_loading import ConversionOps
    from transformers.quantizers.auto import register_quantizer
    from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
    from transformers.utils.quantization_config import QuantizationMethod

    def is_stack(model: nn.Module, name: str) -> bool:
        layer, _, matrix = name.rpartition(".")
        return matrix in matrix_names(model.get_submodule(layer)) and can_quantise_stack(model.get_parameter(name))

    class Rounding(ConversionOps):
        def __init__(self, of_layers: ConversionOps) -> None:
            self.of_layers = of_layers

        def convert(self, input_dict: Json, *given: Any, **options: Any) -> Json:
            stacks = {name: value for name, value in input_dict.items() if is_stack(options["model"], name)}
            others = {name: value for name, value in input_dict.items() if name not in stacks}
            rounded = {name: quantised_stack(one[0] if isinstance(one, list) else one) for name, one in stacks.items()}
            return rounded | (self.of_layers.convert(others, *given, **options) if others else {})

    class Quantiser(Bnb4BitHfQuantizer):
        def param_needs_quantization(self, model: "PreTrainedModel", param_name: str, **options: Any) -> bool:
            return is_stack(model, param_name) or super().param_needs_quantization(model, param_name, **options)

        def get_quantize_ops(self) -> ConversionOps:
            return Rounding(super().get_quantize_ops())  # type: ignore[no-untyped-call]

        def preprocess_model(self, model: "PreTrainedModel", *given: Any, **options: Any) -> None:
            self.quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES  # ours only chose this class
            super().preprocess_model(model, *given, **options)

    name = "nf4_with_experts"
    register_quantizer(name)(Quantiser)
    return name


def prepare_layers(model: "PreTrainedModel", dtype: torch.dtype) -> None:
    """Have 4-bit layers compute in the run's precision, and in the same way in training and in evaluation."""
    layers = [layer for layer in model.modules() if is_quantised(layer)]
    require(layers, "model.quantization: this model has no linear layer that bitsandbytes can quantise.")
    for layer in layers:
        # On a CPU, its first pass in eval mode would lay the weights out for inference, and break the backward pass.
        vars(layer).update(compute_dtype=dtype, compute_type_is_set=True, support_avx512bf16_for_cpu=False)
        vars(layer.weight)["quant_state"].dtype = dtype


def plain_layer(layer: Any) -> nn.Module:
    """Make a layer of the model's own kind on the host, in fp32, that computes what a 4-bit one does."""
    from transformers.pytorch_utils import Conv1D

    is_transposed = getattr(layer, "source_cls", None) is Conv1D
    sizes = layer.in_features, layer.out_features
    with torch.device("meta"):
        plain = Conv1D(*reversed(sizes)) if is_transposed else nn.Linear(*sizes, bias=layer.bias is not None)
    weight = plain_weight(layer).to("cpu", torch.float32)
    plain.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)
    if layer.bias is not None:
        plain.bias = nn.Parameter(layer.bias.detach().to("cpu", torch.float32, copy=True), requires_grad=False)
    return plain


def forget_quantisation(model: "PreTrainedModel") -> None:
    """Remove the marks that say that a model is quantised, once its layers no longer are."""
    for module in model.modules():
        for name in (
            "is_quantized",
            "is_loaded_in_4bit",
            "quantization_method",
            "hf_device_map",
            "_weight_conversions",
        ):
            vars(module).pop(name, None)
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
