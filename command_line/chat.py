"""The `chat` command: talk to a run's model in the terminal. Only the answers go to the standard output."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace

from litpolicy.callbacks.predictions import answering_model
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.language.answering.answerer import Answerer, NoRoomError
from litpolicy.lightning_modules.language.answering.answers import at_temperature
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Messages

from .export import LOADING_TRAINER
from .job import Job

CHAT_TRAINER = {key: value for key, value in LOADING_TRAINER.items() if key != "accelerator"}
CLEAR = "/clear"
# What a terminal would obey: the C0 and C1 controls but for tab and newline, and what reorders text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def chat(job: Job, temperature: float | None) -> None:
    """Answer each line of the standard input, until it ends."""
    require(job.output is None, "chat writes no file. Leave out --output, and redirect the standard output.")
    with redirect_stdout(sys.stderr):
        answerer = _load(job, temperature)
    conversation = Conversation(answerer, is_sampled=temperature is not None)
    is_interactive = sys.stdin.isatty()
    if not answerer.takes_chats:
        _note("This model takes plain prompts, not conversations, so each line is answered by itself.")
    if is_interactive:
        _note(f"Type a message. {CLEAR} starts a new conversation, and Ctrl-D ends the chat.")
    for line in _typed_lines() if is_interactive else _piped_lines():
        if line.strip() == CLEAR:
            conversation.history.clear()
        elif line.strip():
            try:
                with redirect_stdout(sys.stderr):
                    text, stopped = conversation.reply(line)
            except UsageError as error:
                if not is_interactive:  # the lines that follow may build on this one
                    raise
                _note(str(error))
                continue
            if not _show(printable(text)):
                return
            if not stopped:
                _note("[The answer was cut off, by model.max_new_tokens or by the end of the context.]")


class Conversation:
    """The messages so far, and the model's reply to the next."""

    def __init__(self, answerer: Answerer, *, is_sampled: bool) -> None:
        self.history: Messages = []
        self._answerer = answerer
        self._samples = 1 if is_sampled else None
        self._replies = 0

    def reply(self, line: str) -> tuple[str, bool]:
        """Return the answer to a message, and whether it is complete. A refused message stays out of the history."""
        messages = [*self.history, {"role": "user", "content": line}]
        seed = derive_seed(self._answerer.settings.seed, "chat", self._replies)
        answerer = self._answerer.changed(seed=seed)
        try:
            ((answer,),) = answerer.answer([messages if answerer.takes_chats else line], self._samples)
        except NoRoomError as error:
            if not self.history:
                raise
            raise UsageError(f"{error} That includes the conversation so far: {CLEAR} starts a new one.") from error
        self._replies += 1
        if answerer.takes_chats:
            self.history = [*messages, *answerer.as_messages(answer)]
        return answer.text, answer.stopped


def printable(text: str) -> str:
    """Spell out each character of a model's that a terminal would take as a command."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def _load(job: Job, temperature: float | None) -> Answerer:
    """Load the weights as `predict` would, in a stage that reads no rows."""
    model = answering_model(job.model, job.data, "chat")
    if temperature is not None:
        model.sampling = at_temperature(model.sampling, temperature)
    job.trainer.predict(model, datamodule=job.data, ckpt_path=job.weights(), weights_only=True)
    model.prompting = replace(model.prompting, system_prompt=model.data.system_text())  # a flag may have changed it
    return model.answerer()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # it gives `input` line editing, and Windows has none
        import readline  # noqa: F401
    while True:
        try:
            with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
                line = input("> ")
        except (EOFError, KeyboardInterrupt) as stop:
            _note("")
            if isinstance(stop, EOFError):
                return
            raise
        yield line.encode(errors="replace").decode()  # bytes that were no text


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="strict")
    try:
        for line in sys.stdin:
            require("\0" not in line, "The input is not plain text. Save it as UTF-8.")
            yield line.removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"The input is not text in {error.encoding}. Save it as UTF-8.") from error


def _show(text: str) -> bool:
    """Print an answer. Returns whether anything still reads the output."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again as it exits
        return False
    return True


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
