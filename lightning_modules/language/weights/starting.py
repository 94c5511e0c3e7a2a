"""Tell whether a checkpoint belongs to a model. It holds only what was trained, not what training started from."""

from collections.abc import Collection
from dataclasses import replace

from litpolicy.errors import require
from litpolicy.lm.hub.fingerprints import is_same_fingerprint
from litpolicy.lm.hub.lora import ALL_LINEAR
from litpolicy.lm.kernels.four_bits import is_quantised_stack
from litpolicy.lm.kernels.structure import routers
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.pictures.towers import image_towers, tower_weights, within
from litpolicy.runtime.types import Checkpoint, Json


def identify(lm: LanguageModel) -> Json:
    """Return what a checkpoint stores about the starting weights, and the date that their template is told."""
    return {
        "starting_weights": lm.fingerprint,
        "starting_name": lm.settings.name_or_path,
        "starting_place": lm.source.named.name,
        "hub_commits": lm.source.commits,
        "rounds_adapters_base": lm.source.adapter_needs_4_bits,
        "rounds_experts": lm.source.rounds_experts,
        "date": lm.day.isoformat(),
        **({"symbols": dict(lm.settings.symbols)} if lm.is_from_scratch else {}),
        **_rounded_weights(lm),
        **({"unsaved_base": lm.source.unsaved_base} if lm.source.unsaved_base else {}),
    }


def _rounded_weights(lm: LanguageModel) -> Json:
    """Identify a base in 4 bits by its files, since the fingerprint of the loaded weights leaves most of them out."""
    return {"base_fingerprint": lm.source.base_fingerprint} if lm.is_in_4_bits else {}


def match_layers(lm: LanguageModel, checkpoint: Checkpoint) -> bool:
    """Adapt the layers that PEFT chooses, if a checkpoint's run did and this one names none.

    Returns whether those differ from the loaded model's, as they do in a mixture of experts.
    """
    stored = checkpoint["litpolicy"].get("fixed_settings") or checkpoint["hyper_parameters"]
    own = lm.settings.lora
    if own is None or "target_modules" in own or stored.get("lora") != own | {"target_modules": ALL_LINEAR}:
        return False
    lm.settings.lora = stored["lora"]
    return lm.is_loaded and bool(routers(lm.network))


def match_loading(lm: LanguageModel, checkpoint: Checkpoint, trained: Collection[str]) -> bool:
    """Set a model to load as it did in a checkpoint's run. Returns whether that differs from how it is loaded now.

    That run may have counted a multimodal model's towers as trained, put a 4-bit adapter on an unrounded base, or
    left the experts out of the 4 bits.
    """
    of_towers = tower_weights(lm.network, checkpoint["state_dict"]) - set(trained)
    if of_towers - within(image_towers(lm.network), of_towers):
        lm.settings.train_every_tower = True
    elif of_towers:
        lm.settings.train_towers = True
    rounds_here = lm.source.adapter_needs_4_bits and not lm.settings.quantization
    is_unrounded = rounds_here and not checkpoint["litpolicy"]["rounds_adapters_base"]
    if is_unrounded:
        lm.source = replace(lm.source, adapter_needs_4_bits=False)
    has_plain_experts = not checkpoint["litpolicy"].get("rounds_experts", True)
    if has_plain_experts:
        lm.source = replace(lm.source, rounds_experts=False)
    has_other_experts = has_plain_experts and any(map(is_quantised_stack, lm.network.parameters()))
    return bool(of_towers) or is_unrounded or has_other_experts


def require_same_start(lm: LanguageModel, checkpoint: Checkpoint) -> None:
    """Refuse another model than the checkpoint's. The weights decide, wherever they lie and however that is typed."""
    stored = checkpoint["litpolicy"]
    found = {"starting_weights": lm.fingerprint, **_rounded_weights(lm)}
    is_same = all(is_same_fingerprint(stored.get(key, value), value) for key, value in found.items())
    if is_same and stored.get("unsaved_base") == lm.source.unsaved_base:
        return
    name = lm.settings.name_or_path
    stored_name = stored["starting_name"]
    same_place = stored["starting_place"] == lm.source.named.name if "starting_place" in stored else stored_name == name
    if lm.settings.loaded is not None or "unsaved_base" in stored:
        is_all_stored = all(weight.requires_grad for weight in lm.network.parameters())
        require(
            same_place and is_all_stored and lm.reference is None,
            f"The checkpoint started from {stored_name}, and {name} has other weights. Give the model as it was then: "
            "load it anew, repeat any changes that you made to it, and do not train it first.",
        )
        return
    require(
        same_place,
        f"The checkpoint started from model.model_name_or_path={stored_name}, and {name} has other weights. Name the "
        "same model, wherever it is now.",
    )
    commit = stored["hub_commits"].get(name)
    way_out = f"Set model.revision to {commit}" if commit else "Restore them"
    require(
        lm.settings.lora is None and lm.reference is None,
        f"The weights in {name} have changed since the checkpoint, which needs them as its base or its reference. "
        f"{way_out}, or start a new run.",
    )
