"""Name the keywords of a JSON schema that llguidance does not enforce. It reports some, and passes over the others."""

import json
import re
from collections.abc import Iterator, Sequence

from litpolicy.errors import brief, listing
from litpolicy.runtime.types import Json

_WITH_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ENFORCED = (
    *_WITH_SCHEMAS,
    *_WITH_NAMED_SCHEMAS,
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_ANNOTATIONS = (
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
)
_TOO_NEW = {"const": re.compile("draft-04"), "prefixItems": re.compile("draft-0|2019-09")}  # for such a $schema
_UNIMPLEMENTED = re.compile(r"Unimplemented keys: (\[.*?\])")


def grammar_warnings(source: str, reported: Sequence[str], name: str) -> list[str]:
    """Say what a `grammar_source` leaves unenforced. `reported` are llguidance's warnings about it."""
    schema = json.loads(source)["grammars"][0].get("json_schema") if source.startswith("{") else None
    keywords = list(_unenforced(schema, str(schema.get("$schema")))) if schema else []
    keywords += [keyword for keys in _UNIMPLEMENTED.findall(" ".join(reported)) for keyword in json.loads(keys)]
    warnings = [
        f"{name} is not enforced in full: {brief(warning)}" for warning in reported if not _UNIMPLEMENTED.match(warning)
    ]
    if keywords:
        warnings.append(
            f"{name}: its json_schema is enforced except for {listing(dict.fromkeys(keywords))}, which an answer may "
            "break. Check the spelling, or check that in a reward."
        )
    return warnings


def _unenforced(schema: object, draft: str) -> Iterator[str]:
    """Yield such keywords from a schema, or a list of them, and from the schemas within."""
    if isinstance(schema, list):
        for part in schema:
            yield from _unenforced(part, draft)
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in _ANNOTATIONS or keyword.startswith("x-"):
            continue
        if not _is_enforced(keyword, schema, draft):
            yield keyword
        elif keyword in _WITH_SCHEMAS:
            yield from _unenforced(value, draft)
        elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
            yield from _unenforced(list(value.values()), draft)


def _is_enforced(keyword: str, schema: Json, draft: str) -> bool:
    if keyword == "format":  # a number's, such as int32, is not
        return "string" in str(schema.get("type", "string"))
    if keyword == "required":  # as true or false within a property, it is not
        return isinstance(schema[keyword], list)
    return keyword in _ENFORCED and not (keyword in _TOO_NEW and _TOO_NEW[keyword].search(draft))
