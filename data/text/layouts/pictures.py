"""Find a row's pictures and their places, in the layouts of TRL, LLaVA, OpenAI and Anthropic.

Nothing here opens a picture. A text gets a reference to each of its pictures, which `with_marks` later replaces.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from litpolicy.data.pictures.loading import picture_in
from litpolicy.errors import require
from litpolicy.lm.pictures.picture import Picture, pictures_in
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import counted
from litpolicy.runtime.types import Json, Messages

from .media import holds_media
from .survey import Survey, is_blank
from .wrapped import parsed

MAX_PICTURES = 64
TOO_MANY = f"it has more than the limit of {MAX_PICTURES} pictures."
PLACEHOLDER = "<image>"
USUAL_NAMES = ("images", "image")
_NAME = re.compile(
    r"(?:(?:input|source|question|query|prompt)_)?(?:image|img|picture|pic|photo|screenshot|figure|fig|diagram)s?"
    r"(?:_?(?:path|file|name|file_?name|file_?path|url|uri|link|bytes|base64|b64|data|list)s?)?"
)
_PART_TYPES = ("image", "image_url", "input_image")
_NO_PICTURE = ("nan", "none", "null", "na", "n/a")  # what tables write in an empty cell
_PLACE = "PLACE3F9A60D2"  # stands where a part has no picture of its own
_REFERENCE = re.compile(r"GIVEN3F9A60D2(\d\d)")
_WRITTEN_PLACE = re.compile(rf"{PLACEHOLDER}\r?\n|\r?\n{PLACEHOLDER}(?!\r?\n)|{PLACEHOLDER}")
_IN_AN_ANSWER = "an assistant's turn has a picture, which a model cannot write. Put it in a user's turn or a result."

Text = str | Messages | None


def picture_column(cells: Json, survey: Survey) -> str | None:
    """Choose among cells that are named for pictures the one that holds some. Of equally likely ones, choose none."""
    filled = [name for name, cell in cells.items() if not is_blank(cell)]
    found = [name for name in filled if holds_media(name, cells[name]) or _has_one_elsewhere(name, survey)]
    likeliest = [name for name in USUAL_NAMES if name in found][:1] or found
    return likeliest[0] if len(likeliest) == 1 else None


@lru_cache(maxsize=4096)  # every row of a file has the same few names
def is_named_for_pictures(name: str) -> bool:
    """Whether a column's key is one such as images, img_path or screenshot."""
    return bool(_NAME.fullmatch(name))


def holds_pictures(name: str, cell: object) -> bool:
    """Whether a cell holds pictures, by both its column's key and its value."""
    return is_named_for_pictures(name) and holds_media(name, cell)


class RowPictures:
    """The pictures that one row gives.

    Args:
        column: The cell of the role `images`.
        ignored: What `data.ignore` lists. Parts of such a type are left out.
        has_ignored_column: Whether it lists the row's pictures. Then the parts that stand for them are left out.

    Attributes:
        given: Each distinct picture as the row has it, such as a path.
        listed: A reference for each picture in the column.
    """

    def __init__(self, column: object, ignored: Collection[str], *, has_ignored_column: bool) -> None:
        self.given: list[object] = []
        self.listed = [self._reference(picture) for picture in _listed_in(column)]
        self._ignored = ignored
        self._place = "" if has_ignored_column and not self.listed else _PLACE

    def as_text_parts(self, content: Any) -> Any:
        """Replace the pictures among the parts of a message, and of any tool's result within it, by text."""
        if _is_picture_part(content):
            content = [content]
        if not isinstance(content, list):
            return content
        return [self._as_text_part(part) for part in content]

    def placed(self, example: Example, is_among_pictures: Callable[[], bool]) -> Example:
        """Put the column's pictures at their placeholders, or else at the start.

        Args:
            example: A prompt with its answer, or a plain text.
            is_among_pictures: Tells whether other rows have pictures. If none has, `<image>` is only text.
        """
        answer = None if example.prompt is None else example.completion
        turns = [*_turns(example.asked, "user"), *_turns(answer, "assistant")]
        if not (self.given or any(PLACEHOLDER in turn["content"] or _PLACE in turn["content"] for turn in turns)):
            return example
        asked = "\0".join(turn["content"] for turn in turns if turn["role"] != "assistant")
        answered = "\0".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        require(_PLACE not in answered and not _REFERENCE.search(answered), _IN_AN_ANSWER)
        places = asked.count(_PLACE)
        if PLACEHOLDER in asked and (self.given or is_among_pictures()):
            places += asked.count(PLACEHOLDER)
        within = [found[0] for found in _REFERENCE.finditer(asked)]
        if not places and self.listed in ([], within):  # a column may repeat the pictures of the parts
            return example
        require(places >= len(self.listed) or PLACEHOLDER not in answered, _IN_AN_ANSWER)
        advice = "" if self.listed else " data.columns.images names their column."
        require(
            places == len(self.listed) or not (places or within),
            f"it has {counted(places, 'placeholder')} for {counted(len(self.listed), 'picture')}.{advice}",
        )
        fill = self._at_placeholders if places else self._at_the_start
        if example.prompt is None:
            return replace(example, completion=fill([example.completion])[0])
        texts = [example.prompt, example.completion if isinstance(example.completion, list) else None]
        prompt, completion = fill(texts)
        (plain,) = fill([example.plain_prompt])
        assert not isinstance(plain, list)
        return replace(example, prompt=prompt, completion=completion or example.completion, plain_prompt=plain)

    def _reference(self, picture: object) -> str:
        if picture not in self.given:
            require(len(self.given) < MAX_PICTURES, TOO_MANY)
            self.given.append(picture)
        return f"GIVEN3F9A60D2{self.given.index(picture):02}"

    def _as_text_part(self, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") == "tool_result" and "content" in part:
            return {**part, "content": self.as_text_parts(part["content"])}
        if not _is_picture_part(part):
            return part
        text = ""
        if part["type"] not in self._ignored:
            picture = picture_in(part)
            text = self._place if picture is None else self._reference(picture)
        beside = part.get("text") if isinstance(part.get("text"), str) else ""
        return {"type": "text", "text": text + _WRITTEN_PLACE.sub("", beside)}

    def _at_placeholders(self, texts: list[Text]) -> list[Text]:
        waiting = iter(self.listed)

        def fill(text: str) -> str:
            return re.sub(_PLACE, lambda _: next(waiting, ""), _WRITTEN_PLACE.sub(_PLACE, text))

        return [_changed(text, fill, but="assistant") for text in texts]

    def _at_the_start(self, texts: list[Text]) -> list[Text]:
        first, *rest = texts
        references = "".join(self.listed)
        if not isinstance(first, list):
            return [None if first is None else references + first, *rest]
        roles = [turn["role"] for turn in first]
        require("user" in roles, "its prompt has no turn of the user's to put its pictures in.")
        turns = [dict(turn) for turn in first]
        question = turns[roles.index("user")]
        question["content"] = references + question["content"]
        return [turns, *rest]


def has_references(text: Text) -> bool:
    """Whether a text that has been read refers to a picture."""
    return any(_REFERENCE.search(turn["content"]) for turn in _turns(text, "user"))


def marked_text(text: str, pictures: Sequence[Picture]) -> str:
    """Replace each reference by its picture's mark. `pictures` are those of `RowPictures.given`."""
    return _REFERENCE.sub(lambda found: "".join(one.mark for one in pictures[int(found[1]) :][:1]), text)


def with_marks(example: Example, pictures: Sequence[Picture]) -> Example:
    """Give an example its pictures, and their marks in place of the references."""

    def marked(text: Any) -> Any:
        return _changed(text, lambda content: marked_text(content, pictures))

    prompt, completion = marked(example.prompt), marked(example.completion)
    answers = [marked(answer) for answer in example.answers]
    turns = [turn for text in (prompt, *(answers or [completion])) for turn in _turns(text, "user")]
    return replace(
        example,
        prompt=prompt,
        completion=completion,
        answers=answers,
        plain_prompt=marked(example.plain_prompt),
        pictures=[picture for turn in turns for picture in pictures_in(turn["content"])],
    )


def without_pictures(cell: object) -> object:
    """Return a cell in which each part with a picture is only `{"type": "image"}`."""
    value = parsed(cell)
    if _is_picture_part(value):
        return {"type": "image"}
    if isinstance(value, list):
        bare: object = [without_pictures(item) for item in value]
    elif isinstance(value, dict):
        bare = {name: without_pictures(item) for name, item in value.items()}
    else:
        return cell
    return cell if bare == value else bare


def _is_picture_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def _has_one_elsewhere(name: str, survey: Survey) -> bool:
    """Whether other rows have pictures in a column, so that a cell which looks like none is a bad one."""
    return not survey.is_generated and survey.ask(_has_a_picture, name)


def _has_a_picture(cells: Iterable[object]) -> bool:
    return any(holds_media("image", cell) for cell in cells)


def _listed_in(cell: object) -> list[object]:
    if cell is None:
        return []
    value = parsed(cell)
    items = value if isinstance(value, list | tuple) else [value]
    require(len(items) <= MAX_PICTURES, TOO_MANY)
    pictures = [picture_in(item) for item in items]
    for item, picture in zip(items, pictures, strict=True):
        is_lost = picture is None and isinstance(item, dict) and not all(map(is_blank, item.values()))
        require(not is_lost, "a picture that is an object must have it under bytes, path or url.")
    is_none = [one is None or (isinstance(one, str) and one[:5].lower() in _NO_PICTURE) for one in pictures]
    return [picture for picture, is_missing in zip(pictures, is_none, strict=True) if not is_missing]


def _turns(text: Text, role: str) -> Messages:
    """List the turns of a chat. A string is one turn of this role."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text or []


def _changed(text: Text, change: Callable[[str], str], but: str = "") -> Text:
    """Apply a function to a string, or to the content of every turn but those of one role."""
    if not isinstance(text, list):
        return text and change(text)
    return [turn if turn["role"] == but else {**turn, "content": change(turn["content"])} for turn in text]
