"""Choose the grammar that an algorithm's answers are held to."""

from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import require
from litpolicy.lm.grammar.masks import Grammar
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.requests import Stops
from litpolicy.runtime.messages import log
from litpolicy.runtime.types import Json


def find_grammar(
    given: Json | None, lm: LanguageModel, data: TextRows, stops: Stops, *, has_own_stop_strings: bool
) -> Grammar | None:
    """Take `model.grammar`, or else the task's, or else that of the export that the run starts from. Then check it."""
    spec = given
    name = "model.grammar"
    if spec is None:
        spec = data.grammar()
        name = "the task's grammar"
    if spec is None:
        spec = lm.source.grammar
        name = f"the grammar of {lm.settings.name_or_path}"
    if not spec:
        return None
    require(not has_own_stop_strings, f"model.stop_strings would cut an answer short of {name}. Leave them out.")
    grammar = Grammar(spec, name, lm.source.tokenizer, stops.token_ids)
    grammar.require_room(stops.max_new_tokens)
    for warning in grammar.warnings:
        lm.warnings.add(warning)
    if given is None:
        log.info(f"Answers are held to {name}. For free answers, set model.grammar to {{}}.")
    return grammar


def warn_of_reasoning(grammar: Grammar, lm: LanguageModel, data: TextRows) -> None:
    """Warn if the template opens the reasoning, and the grammar has no way to close it. It reads a training row."""
    example = data.prompt_format()
    if not lm.tokeniser.is_chat(example):
        return
    form = lm.tokeniser.template.reasoning
    if form.is_open(lm.tokeniser.decode(lm.tokeniser.prompt(example))) and form.end not in str(grammar.spec):
        lm.warnings.add(
            f"The chat template opens the model's reasoning, and {grammar.name} never closes it with {form.end}, so "
            "the model cannot reason first. Allow that, or set model.chat_template_kwargs to {enable_thinking: false}."
        )
