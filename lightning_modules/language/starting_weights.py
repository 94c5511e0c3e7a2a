"""Tell whether a checkpoint belongs to a model. It holds only what was trained, not what training started from."""

from litpolicy.errors import require
from litpolicy.lm.model import LanguageModel
from litpolicy.runtime.types import Checkpoint, Json


def identify(lm: LanguageModel) -> Json:
    """Return what a checkpoint stores about the starting weights."""
    return {
        "starting_weights": lm.fingerprint,
        "starting_name": lm.settings.name_or_path,
        "starting_place": lm.source.named.name,
        "hub_commits": lm.source.commits,
        "rounds_adapters_base": lm.source.adapter_needs_4_bits,
        **_rounded_weights(lm),
    }


def _rounded_weights(lm: LanguageModel) -> Json:
    """Identify a base in 4 bits by its files, since the fingerprint of the loaded weights leaves most of them out."""
    return {"base_fingerprint": lm.source.base_fingerprint} if lm.is_in_4_bits else {}


def require_same_start(lm: LanguageModel, checkpoint: Checkpoint) -> None:
    """Refuse another model than the checkpoint's. The weights decide, wherever they lie and however that is typed."""
    stored = checkpoint["litpolicy"]
    found = {"starting_weights": lm.fingerprint, **_rounded_weights(lm)}
    if all(stored.get(key, value) == value for key, value in found.items()):
        return
    name = lm.settings.name_or_path
    stored_name = stored["starting_name"]
    same_place = stored["starting_place"] == lm.source.named.name if "starting_place" in stored else stored_name == name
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
