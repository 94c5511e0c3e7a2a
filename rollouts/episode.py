"""One episode while it is played: what the world answers to each turn, and why it ends."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Literal, get_args

from litpolicy.errors import UsageError
from litpolicy.lm.chat.calls import Call
from litpolicy.lm.packing import Tokens
from litpolicy.lm.pictures.messages import observation_for_users, pictures_of
from litpolicy.lm.pictures.picture import Picture, without_marks
from litpolicy.lm.sampling.requests import Answer, Trajectory
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.time_limits import TimeLimitError
from litpolicy.runtime.types import Json, Messages, Metrics

from .agents.environments import ContractError, EnvironmentInstance, EnvironmentPool
from .agents.observations import BadPictureError, Observation
from .agents.tools import Tool, ToolResult, bad_picture_result, error_result, methods_of, run_call
from .agents.world import World
from .dialogue.history import History
from .dialogue.replies import Reply, ReplyReader
from .dialogue.transcript import Turn, marked_text, messages_of, sequences_of, whole_answer
from .user_code.guard import safe_account

Ending = Literal["answer", "cut_off", "done", "max_turns", "context", "error"]
COUNTS = ("tool_calls", "failed_calls", "unparsed_calls", "cut_observations")
MAX_CALLS_IN_A_TURN = 32
NO_PROMPT = "A row has no prompt, and reset returns none. data.columns.instruction names the prompt's column."


class Episode:
    """The model's turns, and the world's observations between them. In an empty world, it is one answer.

    `reset` and `act` run the user's code, and may run in any thread. The rest use the tokenizer.

    Args:
        context: The most tokens in a prompt with its answer, and in all of the episode's answers.

    Attributes:
        example: The row, with its tools, and after `reset` with what that returned.
        faults: What went wrong in the user's code, for warnings.
        error: What ended the episode, if the user's code raised.
        failed_code: Which code that was, as in `the environment's reset`.
    """

    prompt: list[int]

    def __init__(self, world: World, reader: ReplyReader, example: Example, context: float) -> None:
        self.example = world.schemas.shown_in(example)
        self.instance: EnvironmentInstance | None = None
        self.turns: list[Turn] = []
        self.ending: Ending | None = None
        self.faults: list[str] = []
        self.error: Exception | None = None
        self.failed_code = ""
        self._world = world
        self._reader = reader
        self._context = context
        self._pool = world.pools.get(world.schemas.environment_of(example))
        self._tools: dict[str, Tool] = {}
        self._worker = world.new_worker()
        self._counts = Counter[str]()
        self._observations: Messages = []
        self._pictures: list[Picture] = []  # those of the observations, whose marks are good while they are held
        self._added = Observation()

    def reset(self, seed: int) -> None:
        """Reset an instance of the environment, if there is one, and make the episode's own tools."""
        if self._pool is not None:
            self._reset_environment(self._pool, seed)
        if self.ending is not None:
            return
        try:
            self._tools = {tool.__name__: tool for tool in self._world.tools.for_episode(self._worker)} | self._tools
        except Exception as error:
            self._fail("the constructor of a class in model.tools", error)

    def _reset_environment(self, pool: EnvironmentPool, seed: int) -> None:
        """Reset an instance, and add what it returns to the prompt."""
        try:
            self.instance = self._world.lend(pool)
            added = self.instance.reset(self._world.row_for_reset(self.example), seed)
            self._check_pictures(added, "The environment's reset")
        except Exception as error:
            self._fail("the environment's reset", error)
            return
        self._worker = self.instance.worker
        if not pool.has_steps:
            self._tools |= {tool.__name__: tool for tool in methods_of(self.instance.environment)}
        self._added = added
        self.example = _with_observation(self.example, added)

    def open(self, prompt: list[int]) -> None:
        """Start from the tokens of `example`, unless they leave the model nothing to answer or no room to."""
        self.prompt = prompt
        if self.ending is not None:
            return
        if not prompt or (_is_blank(self.example) and not self._world.is_empty):
            self.faults.append(NO_PROMPT)
            self.ending = "error"
        elif len(prompt) >= self._context:
            self.ending = "context"

    @property
    def next_prompt(self) -> list[int]:
        """The tokens from which the model is to go on."""
        return self.history.ids if self.turns else self.prompt

    @property
    def environment(self) -> object:
        """The user's object that it is played in, or None."""
        return None if self.instance is None else self.instance.environment

    @cached_property
    def history(self) -> History:
        """The conversation so far, as tokens. An episode of one turn never needs it."""
        return History(self._reader.tokeniser, self.example, self.prompt)

    def add_answer(self, answer: Answer) -> None:
        """Add a turn that the model wrote."""
        prompt = self.next_prompt
        if self._world.is_empty:  # nothing would read a call, or be shown the turn again
            reply = Reply({"role": "assistant", "content": answer.plain_text})
        else:
            reply = self._reader.read(
                prompt, answer, (self.example.tools or []) if self._tools else [], len(self.turns)
            )
        self.turns.append(Turn(prompt, answer, reply))

    def act(self) -> None:
        """Run the latest turn's calls, or else hand it to `step`."""
        turn = self.turns[-1]
        reply = turn.reply
        if reply.error is not None:
            self._counts["unparsed_calls"] += 1
            outcome = error_result(f"The tool call cannot be read: {reply.error}.")
            self._observations = [self._result(outcome, {"name": "error"})]
        elif reply.calls:
            self._observations = self._call_tools(reply)
        elif self._pool is not None and self._pool.has_steps:
            self._step(turn)
        else:
            self.ending = "answer" if turn.answer.stopped else "cut_off"

    def add_observations(self) -> None:
        """Put what `act` returned into the next turn's prompt, unless the episode is over or meets a limit."""
        if self.ending is None and len(self.turns) == self._world.settings.max_turns:
            self.ending = "max_turns"
        if self.ending is not None:
            return
        turn = self.turns[-1]
        try:
            self.history.extend(turn.answer, turn.reply.message, self._observations)
        except UsageError:
            self.faults.append("The chat template rejected a turn of the model's.")
            self.ending = "error"
            return
        sampled = sum(len(earlier.answer.ids) for earlier in self.turns)
        if max(len(self.history.ids), sampled) >= self._context:
            self.ending = "context"
        else:
            turn.observations = self._observations

    def answer(self) -> Answer:
        """Join the turns of a finished episode."""
        last = self.turns[-1] if self.turns else None
        if self._world.is_empty:
            return Answer("", "", stopped=False) if last is None else last.answer
        if self.ending == "cut_off" and last and len(last.prompt) + len(last.answer.ids) >= self._context:
            self.ending = "context"
        metrics: Metrics = {"turns": len(self.turns)}
        metrics |= {name: self._counts[name] for name in COUNTS if self._world.has_tools or name == "cut_observations"}
        metrics |= {f"ended/{ending}": float(ending == self.ending) for ending in get_args(Ending)}
        tokeniser = self._reader.tokeniser
        messages = messages_of(self.turns)
        trajectory = Trajectory(
            prompt=self.prompt,
            added_text=without_marks(self._added.text),
            added_pictures=self._added.pictures,
            sequences=sequences_of(self.turns) or [Tokens.of(self.prompt, [])],
            turn_lengths=[len(turn.answer.ids) for turn in self.turns],
            step_rewards=[turn.reward for turn in self.turns],
            messages=list(map(observation_for_users, messages)),
            ending=str(self.ending),
            faults=self.faults,
            metrics=metrics,
            pictures=pictures_of(messages),
            marked=messages if isinstance(self.example.asked, list) else marked_text(self.turns),
        )
        return whole_answer(self.turns, trajectory, tokeniser, is_chat=tokeniser.is_chat(self.example))

    def _call_tools(self, reply: Reply) -> Messages:
        """Run a turn's calls in order, since a later one may rest on an earlier one's effect."""
        results = []
        for number, (call, entry) in enumerate(zip(reply.calls, reply.message["tool_calls"], strict=True)):
            if number < MAX_CALLS_IN_A_TURN:
                outcome = self._call(call)
            else:
                outcome = error_result(f"A turn may have at most {MAX_CALLS_IN_A_TURN} calls.")
            fields = {"name": call.name} | ({"tool_call_id": entry["id"]} if "id" in entry else {})
            results.append(self._result(outcome, fields))
        return results

    def _call(self, call: Call) -> ToolResult:
        outcome = run_call(call, self._tools, self._worker)
        try:
            self._check_pictures(outcome.observation, f"The tool {call.name}")
        except BadPictureError as error:
            return bad_picture_result(call.name, error)
        return outcome

    def _result(self, outcome: ToolResult, fields: Json) -> Json:
        self._counts["tool_calls"] += 1
        self._counts["failed_calls"] += outcome.failed
        if outcome.fault is not None:
            self.faults.append(outcome.fault)
        return {"role": "tool", **fields, "content": self._shown(outcome.observation)}

    def _step(self, turn: Turn) -> None:
        assert self.instance is not None
        try:
            step = self.instance.step(turn.answer.final_answer)
            self._check_pictures(step.observation, "The environment's step")
        except Exception as error:
            self._fail("the environment's step", error)
            return
        turn.reward = step.reward
        if step.done:
            self.ending = "done"
        else:
            self._observations = [{"role": "user", "content": self._shown(step.observation)}]

    def _check_pictures(self, observation: Observation, code: str) -> None:
        """Stop the run if the model takes no pictures. One that only its processor refuses is a `BadPictureError`."""
        processor = self._reader.tokeniser.pictures
        for picture in observation.pictures:
            if not processor.takes_pictures:
                raise ContractError(
                    f"{code} returns a picture, and {processor.name} is a model of text alone. Return text, or choose "
                    "a model that takes pictures, such as HuggingFaceTB/SmolVLM-256M-Instruct."
                )
            try:
                processor.expansion(picture)
            except UsageError as error:
                raise (BadPictureError if processor.is_usable else ContractError)(str(error)) from error

    def _shown(self, observation: Observation) -> str:
        """Make the content of an observation's message."""
        limit = self._world.settings.max_observation_length
        self._pictures += observation.pictures
        if observation.length > limit:
            self._counts["cut_observations"] += 1
            observation = observation.cut_to(limit)
        return observation.text

    def _fail(self, code: str, error: Exception) -> None:
        if isinstance(error, ContractError):
            raise error
        self.ending = "error"
        self.error = error
        self.failed_code = code
        if isinstance(error, TimeLimitError):
            self.faults.append(f"{code.capitalize()} took longer than model.tool_timeout.")
        elif isinstance(error, BadPictureError):
            self.faults.append(f"{code.capitalize()} returned what cannot be shown: {safe_account(error)}")
        else:
            self.faults.append(f"{code.capitalize()} raised {safe_account(error)}")


def _is_blank(example: Example) -> bool:
    asked = example.asked
    return not (any(message["content"] for message in asked) if isinstance(asked, list) else asked)


def _with_observation(example: Example, added: Observation) -> Example:
    """Add to the end of a row's prompt."""
    prompt = example.asked
    text = added.text
    if not text:
        return example
    example = replace(example, pictures=[*example.pictures, *added.pictures])
    if not isinstance(prompt, list):
        return replace(example, prompt=(prompt or "") + text)
    last = {**prompt[-1], "content": prompt[-1]["content"] + text}
    plain = None if example.plain_prompt is None else example.plain_prompt + text
    return replace(example, prompt=[*prompt[:-1], last], plain_prompt=plain)
