"""Join an algorithm's keys with what its task brings: the grammar, the environment, the rewards and pictures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import require
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Stops
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.runner import RewardRunner
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.types import Json


@dataclass(frozen=True)
class RewardSettings:
    """Which rewards to run, and how. `RolloutAlgorithm` documents each."""

    entries: Sequence[object]
    weights: Sequence[float] | None
    timeout: float
    workers: int
    on_error: Literal["stop", "skip"]

    def __post_init__(self) -> None:
        require(0 < self.timeout < 1e8, "model.reward_timeout must be above 0 and below 1e8 seconds.")
        require(1 <= self.workers <= 1024, "model.reward_workers must be from 1 to 1,024.")


def find_reward_runner(settings: RewardSettings, data: TextRows, world: World, importer: Importer) -> RewardRunner:
    """Import `model.rewards`, or else take the task's. An environment's own reward is added to either."""
    entries = settings.entries or data.rewards()
    own = world.rewards()
    require(entries or own, f"{type(data).__name__} brings no reward. Set model.rewards, as in my_file.py:my_reward.")
    rewards = find_rewards(entries, settings.weights, importer, own)
    return RewardRunner(rewards, settings.timeout, settings.workers, skip_failures=settings.on_error == "skip")


def find_world(settings: AgentSettings, data: TextRows, importer: Importer, warnings: Warnings) -> World:
    """Import and check the tools and the environment, which may be the task's own. There may be none."""
    own = data.environment_factory()
    if own is not None:
        require(not settings.has_environment, f"{type(data).__name__} brings its own environment. Unset the model's.")
        settings = replace(settings, environment_factory=own, max_turns=settings.max_turns or data.max_turns)
    world = World(settings, importer)
    if world.is_empty and settings.max_turns is not None:
        warnings.add("model.max_turns has no effect without tools or an environment.")
    return world


def find_grammar(
    given: Json | None,
    lm: LanguageModel,
    of_task: Callable[[], Json | None],
    stops: Stops,
    *,
    has_own_stop_strings: bool,
) -> Grammar | None:
    """Take `model.grammar`, or else the task's, or else that of the export that the run starts from. Then check it."""
    spec = given
    name = "model.grammar"
    if spec is None:
        spec = of_task()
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


def warn_of_reasoning(lm: LanguageModel, data: TextRows) -> None:
    """Warn if the template opens the reasoning, and the grammar has no way to close it. It reads a training row."""
    grammar = lm.grammar
    if grammar is None:
        return
    example = data.prompt_format()
    if not lm.tokeniser.is_chat(example):
        return
    form = lm.tokeniser.template.reasoning
    if form.is_open(lm.tokeniser.decode(lm.tokeniser.prompt(example))) and form.end not in str(grammar.spec):
        lm.warnings.add(
            f"The chat template opens the model's reasoning, and {grammar.name} never closes it with {form.end}, so "
            "the model cannot reason first. Allow that, or set model.chat_template_kwargs to {enable_thinking: false}."
        )


def require_overlap_to_be_safe(data: TextRows, rewards: RewardRunner, world: World) -> None:
    """Refuse rewards and tools that would make a run depend on timing, if they ran beside training."""
    require(
        world.is_empty or world.settings.parallel_tools,
        "model.parallel_tools=false keeps tools in the main thread, where they cannot run beside training. Set it to "
        "true, or model.max_staleness to 0.",
    )
    require(
        data.search_task() is None,
        f"{type(data).__name__} rewards an answer by what earlier updates have found. Set model.max_staleness to 0.",
    )
    for reward in rewards.rewards:
        require(
            reward.folder is None,
            f"Importing the reward {reward.name} changes the working folder, which it cannot have beside training. "
            "Use absolute paths there, or set model.max_staleness to 0.",
        )


def expect_pictures(lm: LanguageModel, splits: TextSplits, data: TextRows, world: World, *, is_training: bool) -> None:
    """Note whether the rows have pictures or an episode may bring some, and warn of keys that need any."""
    if splits.has_pictures() or (not world.is_empty and lm.pictures.processor.is_usable):
        lm.pictures.is_expected = True
    elif is_training:
        keys = {"data.max_image_size": data.max_image_size, "model.train_vision": lm.settings.train_towers}
        for key in filter(keys.get, keys):
            lm.warnings.add(f"{key} is set, but no row has a picture.")
