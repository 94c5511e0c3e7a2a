"""A grammar as a config states it: a regular expression, a JSON schema or a Lark grammar."""

import json

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.types import Json

# Not `Any`, within which the parser of configs would read text as YAML: the pattern [0-9] as a list, and no as false.
GrammarSpec = dict[str, str | dict]  # type: ignore[type-arg]
KINDS = ("regex", "json_schema", "lark")
MAX_CHARACTERS = 1 << 20
# One spelling, that of `json.dumps`. With free spaces a model can waste every token on them.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True}  # enforce the rest of a schema that has a keyword such as uniqueItems


def grammar_source(spec: Json, name: str) -> str:
    """Check a grammar without any tokenizer, and return it in llguidance's form. Messages call it `name`."""
    from llguidance import LLMatcher

    require(
        len(spec) == 1 and set(spec) <= set(KINDS),
        f"{name} must have exactly one of the keys {listing(KINDS)}, and it has: {listing(spec)}.",
    )
    ((kind, content),) = spec.items()
    if kind == "json_schema":
        schema = _schema(content, name)
        try:
            source = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE | _LENIENT)  # type: ignore[arg-type]
        except ValueError as error:
            is_deep = "recursion limit" in str(error)
            reason = "it is nested too deeply. Name its parts in $defs" if is_deep else brief(error, 100)
            raise UsageError(f"{name}: its json_schema cannot be read: {reason}.") from error
    else:
        require(isinstance(content, str), f"{name}: its {kind} must be text, not {brief(content, 40)}. Quote it.")
        source = LLMatcher.grammar_from_regex(content) if kind == "regex" else LLMatcher.grammar_from_lark(content)
    require(len(source) <= MAX_CHARACTERS, f"{name} is over the limit of {MAX_CHARACTERS:,} characters.")
    return source


def with_its_ending(source: str, stop_token_ids: list[int]) -> str:
    """Write a `grammar_source` as Lark text in which a stop token follows the answer. Only llguidance can read it."""
    if source.startswith("{"):
        grammar = json.loads(source)["grammars"][0]
        source = grammar.get("lark_grammar") or f"start: %json {json.dumps(grammar['json_schema'])}"
    ending = ",".join(map(str, stop_token_ids))
    return f"%llguidance {{}}\nstart: answer <[{ending}]>\nanswer: %lark {{\n{source}\n}}\n"


def _schema(content: object, name: str) -> str:
    """Take a schema as a mapping or as JSON text."""
    try:
        schema = json.loads(content) if isinstance(content, str) else content
        require(isinstance(schema, dict), "it is no object")
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name}: its json_schema must be a mapping or JSON text: {brief(error, 100)}.") from error
