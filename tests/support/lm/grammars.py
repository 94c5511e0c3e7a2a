"""A grammar of each kind, with a check of an answer that does not use llguidance."""

import ast
import json
import re

PATTERN = r"(yes|no), [0-9]{2,4}é?"
FIELDS = {"token": {"enum": ["yes", "no"]}, "age": {"type": "integer", "minimum": 3, "maximum": 120}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["token", "age"], "additionalProperties": False}
LARK = 'start: sum\nsum: atom ("+" atom)?\natom: /[1-9]/ | "(" sum ")"'


def is_a_record(text):
    record = json.loads(text)
    return list(record) == ["token", "age"] and record["token"] in ("yes", "no") and 3 <= record["age"] <= 120


def is_a_sum(text):
    return bool(re.fullmatch(r"[1-9+()]+", text) and ast.parse(text, mode="eval"))


GRAMMARS = {
    "regex": ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
    "json_schema": ({"json_schema": SCHEMA}, is_a_record),
    "lark": ({"lark": LARK}, is_a_sum),
}


def held_to(kind):
    return f"--model.grammar={json.dumps(GRAMMARS[kind][0])}", "--model.max_new_tokens=32"
