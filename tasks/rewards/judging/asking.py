"""Ask a judge's server for verdicts, and ask again while it is busy or down."""

import asyncio
import random
import time
from collections import Counter
from http import HTTPStatus
from typing import Any

from litpolicy.errors import UsageError
from litpolicy.runtime.machine.connection import (
    Connection,
    ServerError,
    StatusError,
    UnreachableError,
    UnsuitableError,
    reading,
)
from litpolicy.runtime.types import Json

from .grading import JudgeVerdict, Rubric

ROUTE = "/chat/completions"
TRIES = 8  # of one request. Past a rate limit, they go on for as long as there is time.
FIRST_PAUSE = 0.5  # seconds, which double with each try
LONGEST_PAUSE = 30.0
LONGEST_REASON = 2000  # characters
TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")
_ABOUT_THE_REQUEST = (400, 413, 422)  # as for a text that is too long, or that a content filter rejects
_TEMPORARY = (408, 409, 429)  # and all from 500

_jitter = random.SystemRandom()  # which leaves the run's seeded generators alone


class Questioner:
    """Gets the verdicts of one call of the reward. A server that is unfit, or stays down, raises `UsageError`.

    Args:
        settings: The request's fields beside the rubric's. None removes one.
        seconds: How long the call may take. No pause is begun that would end later.
        is_trial: Whether this is the first request, whose rejection or lack of a server means wrong settings.

    Attributes:
        usage: The requests that were sent, and the tokens that the server counted.
    """

    def __init__(
        self, connection: Connection, rubric: Rubric, settings: Json, seconds: float, *, is_trial: bool = False
    ) -> None:
        self.usage: Counter[str] = Counter()
        self._connection = connection
        self._rubric = rubric
        self._settings = settings
        self._deadline = time.monotonic() + seconds
        self._is_trial = is_trial

    async def verdict(self, case: Json) -> JudgeVerdict:
        """Have one answer graded."""
        body = self._rubric.request(case) | self._settings
        body = {name: value for name, value in body.items() if value is not None}
        tries = 0
        while True:
            tries += 1
            try:
                return await self._ask(body)
            except ServerError as error:
                if _status(error) in _ABOUT_THE_REQUEST and not self._is_trial:
                    return JudgeVerdict(None, f"The server {error}.", is_rejected=True)
                pause = self._pause_after(error, tries)
            await asyncio.sleep(pause)

    async def _ask(self, body: Json) -> JudgeVerdict:
        self.usage["requests"] += 1
        reply = await self._connection.ask(ROUTE, body)
        with reading(ROUTE):
            verdict = self._rubric.verdict(reply)
            self.usage.update(_token_counts(reply))
        return JudgeVerdict(verdict.reward, self._connection.quoted(verdict.reason, LONGEST_REASON))

    def _pause_after(self, error: ServerError, tries: int) -> float:
        """Return the seconds to wait before the next try, or raise if there is to be none."""
        status = _status(error)
        problem = f"The judge at {self._connection.url} {error}."
        if isinstance(error, UnsuitableError):
            raise UsageError(problem) from None
        if status is not None and status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TEMPORARY:
            raise UsageError(f"{problem} Check its base_url, model and options.") from None
        if self._is_trial and status is None:
            is_running = " and that it is running" if isinstance(error, UnreachableError) else ""
            raise UsageError(f"{problem} Check its base_url{is_running}.") from None
        pause = min(FIRST_PAUSE * 2 ** min(tries - 1, TRIES), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        if isinstance(error, StatusError):
            pause = max(pause, error.retry_after)
        if tries >= TRIES and status != HTTPStatus.TOO_MANY_REQUESTS:
            raise UsageError(f"{problem} It was asked {tries} times.") from None
        if time.monotonic() + pause >= self._deadline:
            limit = "its timeout" if self._is_trial else "model.reward_timeout"
            raise UsageError(f"{problem} To wait {pause:.3g} seconds and ask again would exceed {limit}.") from None
        return pause


def _status(error: ServerError) -> int | None:
    return error.status if isinstance(error, StatusError) else None


def _token_counts(reply: Any) -> dict[str, int]:
    usage = reply.get("usage") or {}
    return {name: int(usage.get(name) or 0) for name in TOKEN_COUNTS}
