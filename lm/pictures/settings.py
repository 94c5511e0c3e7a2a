"""Load a model's processor from its files, and write a limit on the size of pictures into those."""

import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Files = Mapping[str, bytes]
PROCESSOR_FILE = "processor_config.json"
IMAGE_FILE = "preprocessor_config.json"  # newer models have its content within the other
SHRUNK_TO = "shrunk_to"  # our key in an image processor's settings: the longest side of what it is given
TILING_TYPES = ("idefics3", "smolvlm")


def load_processor(config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase", files: Files) -> Any:
    """Make the model's own processor without its parts for video and sound, which need further libraries."""
    from transformers import PROCESSOR_MAPPING

    own_class: Any = PROCESSOR_MAPPING[type(config)]
    accepts_no_part = {"check_argument_for_proper_class": lambda self, name, part: None}
    settings = _read(files, PROCESSOR_FILE)
    arguments = {name: settings[name] for name in inspect.signature(own_class).parameters if name in settings}
    arguments |= dict.fromkeys(own_class.get_attributes())
    # A processor may add tokens to its tokenizer, and another thread may be using ours.
    arguments |= {"image_processor": _image_processor(config, files), "tokenizer": copy.deepcopy(tokenizer)}
    return type(own_class.__name__, (own_class,), accepts_no_part)(**arguments)


def with_longest_side(config: "PreTrainedConfig", files: Files, side: int) -> dict[str, bytes]:
    """Change a processor's files, so that it makes no picture larger than `side` pixels."""
    own: Json = {}
    if config.model_type in TILING_TYPES:
        own, of_images = _fewer_tiles(config, side)
    else:
        of_images = {SHRUNK_TO: side, **_less_area(_image_processor(config, files), side)}
    changed = {PROCESSOR_FILE: _read(files, PROCESSOR_FILE) | own}
    if "image_processor" in changed[PROCESSOR_FILE]:
        changed[PROCESSOR_FILE]["image_processor"] |= of_images
    if IMAGE_FILE in files:
        changed[IMAGE_FILE] = _read(files, IMAGE_FILE) | of_images
    return {**files, **{name: json.dumps(content, indent=2).encode() for name, content in changed.items() if content}}


def _fewer_tiles(config: "PreTrainedConfig", side: int) -> tuple[Json, Json]:
    """SmolVLM enlarges every picture and cuts it into tiles. A small `side` makes one tile, with fewer tokens."""
    tower = config.vision_config
    cell = tower.patch_size * config.scale_factor  # the side of what becomes one token
    cells = max(1, min(side, tower.image_size) // cell)
    of_images = {
        "size": {"longest_edge": side},
        "max_image_size": {"longest_edge": cells * cell},
        "do_image_splitting": side > tower.image_size,
    }
    return {"image_seq_len": cells**2}, of_images


def _less_area(image_processor: Any, side: int) -> Json:
    """Qwen's processors bound a picture's area. Others have one size, or keep a picture's."""
    if not hasattr(image_processor, "merge_size"):
        return {}
    cell = image_processor.patch_size * image_processor.merge_size
    least = min(
        image_processor.size["shortest_edge"], side**2, 4 * cell**2
    )  # or it would enlarge a shrunk picture again
    is_our_bound = hasattr(image_processor, SHRUNK_TO)  # from an earlier stage
    most = side**2 if is_our_bound else min(image_processor.size["longest_edge"], side**2)
    return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


def _image_processor(config: "PreTrainedConfig", files: Files) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
    from transformers.utils.import_utils import is_torchvision_available

    # transformers 5.17 takes SmolVLM's processor for one that needs torchvision, and would not find it.
    is_hidden = config.model_type == "idefics3" and not is_torchvision_available()
    loader: Any = Idefics3ImageProcessorPil if is_hidden else AutoImageProcessor
    with TemporaryDirectory() as folder:
        for name in {PROCESSOR_FILE, IMAGE_FILE} & set(files):
            Path(folder, name).write_bytes(files[name])
        config.to_json_file(Path(folder, "config.json"))
        return loader.from_pretrained(folder, trust_remote_code=False)


def _read(files: Files, name: str) -> Json:
    return dict(json.loads(files.get(name, b"{}")))
