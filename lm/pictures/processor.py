"""A model's own processor: the tokens that a picture takes, and the tensors that its tower reads."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from litpolicy.errors import UsageError, brief, require

from .picture import Picture
from .settings import IMAGE_FILE, PROCESSOR_FILE, SHRUNK_TO, Files, load_processor, with_longest_side

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REMEMBERED_SIZES = 4096
_OF_TEXT = ("input_ids", "attention_mask")
_ONLY_SHAPES = {"do_rescale": False, "do_normalize": False, "resample": int(Image.Resampling.NEAREST)}  # much faster
_lock = threading.Lock()  # a processor's tokenizer serves one thread at a time


@dataclass(frozen=True)
class Expansion:
    """What a processor writes for a picture of some size."""

    opening: str  # before the picture's first token
    ids: list[int]  # from its first token to its last, with any that part its tiles
    closing: str
    count: int  # of its own tokens
    grid: Tensor | None  # (1, 3): its patches in time, height and width, for a model with positions in all three
    type_names: list[str]  # the model's arguments that flag a picture's tokens


class PictureProcessor:
    """Loads the processor when the first picture comes, so a run on text alone needs none.

    Args:
        name: The model's, for messages.
        files: The processor's, by their names.
        max_size: The longest side of a picture. Unset: as those files say.
    """

    def __init__(
        self,
        name: str,
        config: Any,
        tokenizer: "PreTrainedTokenizerBase",
        files: Files,
        max_size: int | None = None,
    ) -> None:
        self.name = name
        self.config = config
        self.max_size = max_size
        self._tokenizer = tokenizer
        self._own_files = files
        self._expansions: dict[tuple[int, int], Expansion] = {}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_processor"}

    @property
    def takes_pictures(self) -> bool:
        """Whether the model has a tower for pictures, and a token for their places."""
        return all(getattr(self.config, name, None) is not None for name in ("vision_config", "image_token_id"))

    @property
    def is_usable(self) -> bool:
        """Whether the processor can be loaded."""
        try:
            return bool(self.placeholder)
        except UsageError:
            return False

    @property
    def key(self) -> object:
        """Changes whenever the tokens of some picture might."""
        return self.takes_pictures and (self.config.image_token_id, sorted(self._own_files.items()), self.max_size)

    @cached_property
    def files(self) -> Files:
        """The processor's files, with the settings that it works by."""
        if self.max_size is None or not self.takes_pictures:
            return self._own_files
        return with_longest_side(self.config, self._own_files, self.max_size)

    def resized(self, max_size: int | None) -> "PictureProcessor":
        """Make the same processor with another limit."""
        return PictureProcessor(self.name, self.config, self._tokenizer, self._own_files, max_size)

    @property
    def token_id(self) -> int:
        """The model's token for the places of any picture."""
        return int(self.config.image_token_id)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for a picture, and the processor expands."""
        return str(self._processor.image_token)

    @property
    def shrunk_to(self) -> int | None:
        """The longest side that pictures are shrunk to before the processor gets them, where it cannot do that."""
        return getattr(self._processor.image_processor, SHRUNK_TO, None)

    def framed(self, mark: str) -> str:
        """Put around a picture in a plain text what Qwen's templates put around one in a chat."""
        ends = [getattr(self.config, f"vision_{end}_token_id", None) for end in ("start", "end")]
        return mark if None in ends else mark.join(self._text_of([token]) for token in ends)

    def expansion(self, picture: Picture) -> Expansion:
        """Find a picture's tokens. Only its size decides them, so its file is not read."""
        size = self._shrunk(picture.size)
        expansion = self._expansions.get(size)
        if expansion is None:
            if len(self._expansions) >= REMEMBERED_SIZES:
                self._expansions.clear()
            self._expansions[size] = expansion = self._expand(size)
        return expansion

    def tokens(self, picture: Picture) -> list[int]:
        """Return the ids of a picture's expansion, with its own token in place of the model's."""
        token_id = self.token_id
        return [picture.token if token == token_id else token for token in self.expansion(picture).ids]

    def tower_inputs(self, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        """Read some pictures, and return the model's arguments that hold them."""
        images = [picture.open().resize(self._shrunk(picture.size), Image.Resampling.BICUBIC) for picture in pictures]
        found = self._process(images)
        return {name: value for name, value in found.items() if name not in _OF_TEXT and not _flags_tokens(name)}

    def _shrunk(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(1, (self.shrunk_to or max(size)) / max(size))
        return max(1, round(scale * size[0])), max(1, round(scale * size[1]))

    def _expand(self, size: tuple[int, int]) -> Expansion:
        found = self._process([Image.new("RGB", size, "white")], **_ONLY_SHAPES)
        is_picture = found["input_ids"] == self.token_id
        ids = found["input_ids"][0].tolist()
        places = is_picture[0].nonzero()[:, 0].tolist()
        type_names = [name for name in found if _flags_tokens(name)]
        is_plain = all(found[name].bool().equal(is_picture) for name in type_names)
        require(
            places and is_plain and "cross_attention_mask" not in found,
            f"{self.name} is a {self.config.model_type} model, whose way of taking pictures is not supported.",
        )
        first, end = places[0], places[-1] + 1
        opening, closing = self._text_of(ids[:first]), self._text_of(ids[end:])
        return Expansion(opening, ids[first:end], closing, len(places), found.get("image_grid_thw"), type_names)

    def _text_of(self, ids: Sequence[Any]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _process(self, images: list[Image.Image], **options: object) -> dict[str, Tensor]:
        processor = self._processor
        text = self.placeholder * len(images)
        options |= {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            with _lock:
                return dict(processor(images=[images], text=[text], **options))
        except (ValueError, ZeroDivisionError) as error:
            sizes = ", ".join(f"{image.width}×{image.height}" for image in images)
            raise UsageError(f"the model's processor refuses a picture of {sizes}: {brief(error, 120)}") from error

    @cached_property
    def _processor(self) -> Any:
        require(
            self.takes_pictures,
            f"it has a picture, and {self.name} is a model of text alone. Choose one that takes pictures, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct. If the text is complete without them, list their column in "
            "data.ignore.",
        )
        require(
            {PROCESSOR_FILE, IMAGE_FILE} & set(self._own_files),
            f"{self.name} has no processor for pictures. Save one into its folder.",
        )
        try:
            processor = load_processor(self.config, self._tokenizer, self.files)
            processor.image_token  # noqa: B018
        except (OSError, ValueError, ImportError, TypeError, LookupError, AttributeError) as error:
            raise UsageError(f"the processor of {self.name} cannot be loaded: {brief(error, 160)}") from error
        return processor


def _flags_tokens(name: str) -> bool:
    return name.endswith("token_type_ids")
