"""Prompts and conversations with pictures, in the forms in which they leave the library: without any mark."""

import copy
import io
import json
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, cast

from PIL import Image

from litpolicy.runtime.types import Json, Messages

from .picture import Picture, as_parts, has_marks, pictures_in, without_marks

T = TypeVar("T")
PICTURE_COLUMNS = ("images", "image")  # all of a prompt's pictures, and its first, by the names that TRL reads


def pictures_of(text: str | Messages | None) -> list[Picture]:
    """List the pictures of a text or a conversation, in order."""
    contents = [message["content"] for message in text] if isinstance(text, list) else [text]
    return [picture for content in contents if is_marked(content) for picture in pictures_in(str(content))]


def with_marks_changed(value: T, change: Callable[[str], str]) -> T:
    """Apply a function that replaces marks to all the texts within a JSON value."""
    return cast(T, json.loads(change(json.dumps(value)))) if has_marks(repr(value)) else value


def prompt_for_users(prompt: str | Messages | None) -> str | Messages | None:
    """Copy a prompt. If it has a picture, then as in TRL all its messages are lists of parts."""
    if not isinstance(prompt, list):
        return prompt and without_marks(prompt)
    prompt = copy.deepcopy(prompt)
    if not any(is_marked(message["content"]) for message in prompt):
        return prompt
    return [{**message, "content": as_parts(message["content"] or "")} for message in prompt]


def observation_for_users(message: Json) -> Json:
    """Write a message as parts if it has a picture."""
    return {**message, "content": as_parts(message["content"])} if is_marked(message["content"]) else message


def with_images(messages: Messages, pictures: Sequence[Picture]) -> Messages:
    """Copy the messages of an episode, and give each image part its picture, which is decoded only once it is used."""
    messages = copy.deepcopy(messages)
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    for part, picture in zip((part for part in parts if part["type"] == "image"), pictures, strict=False):
        part["image"] = _opened_lazily(picture)
    return messages


def picture_columns(
    pictures: Sequence[Picture], names: Collection[str], read: Callable[[Picture], Image.Image] = Picture.open
) -> Json:
    """Open a prompt's pictures as some of the `PICTURE_COLUMNS`. Each is a copy, which a user's code may draw on."""
    columns: Json = {}
    if "images" in names:
        columns["images"] = [read(picture).copy() for picture in pictures]
    if "image" in names:
        columns["image"] = read(pictures[0]).copy() if pictures else None
    return columns


def _opened_lazily(picture: Picture) -> Image.Image:
    """Leave a picture undecoded if its bytes need no correction, as those that were made of a PIL image."""
    if isinstance(picture.source, bytes):
        image = Image.open(io.BytesIO(picture.source))
        if (image.format, image.mode, image.info) == ("PNG", "RGB", {}):
            return image
    return picture.open()


def is_marked(content: object) -> bool:
    """Whether a message's content is a text with a picture in it."""
    return isinstance(content, str) and has_marks(content)
