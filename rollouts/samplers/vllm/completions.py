"""The requests for /v1/completions, and the reading of their replies. Only token ids travel, never text."""

import bisect
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from litpolicy.errors import require
from litpolicy.lm.sampling.answers import AnswerRules
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.runtime.machine.connection import ServerError, UnsuitableError, reading
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json

PATH = "/v1/completions"
Complete = Callable[[Json], Awaitable[Any]]  # sends a request to one server, and returns the one choice of its reply

TEMPERATURES = (0.01, 2.0)  # vLLM refuses a higher one, and raises a lower one
MAX_STOP_STRINGS = 4
MAX_LISTED = 20  # likeliest tokens that vLLM reports at one place
IMPOSSIBLE = -9999.0  # how it writes the log-probability of a masked token
CHECKED_TOKENS = 24
# All that shapes a draw is stated, since a server fills the gaps from its model's generation config.
NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "watermarking": False,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "logprobs": 0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


@dataclass(frozen=True)
class AnswerWriter:
    """Has a server write answers that end, and read, as those of our own sampler.

    Attributes:
        vocabulary: How many tokens the model has.
    """

    rules: AnswerRules
    sampling: Sampling
    vocabulary: int

    def __post_init__(self) -> None:
        low, high = TEMPERATURES
        require(low <= self.sampling.temperature <= high, f"vLLM needs a model.temperature from {low} to {high}.")

    async def write(self, request: Request, complete: Complete) -> Answer:
        """Write one answer. Where a server stops before our rules do, it is asked for the rest."""
        rules = self.rules
        limit = rules.limit(request)
        ids: list[int] = []
        log_probs: list[float] = []
        stopped = False
        while not stopped and len(ids) < limit:
            if ids and rules.grammar is not None:
                raise ServerError("ended an answer in the middle of its grammar")
            body = self._body(request, ids, limit)
            more_ids, more_log_probs = _drawn(await complete(body), body, self.vocabulary)
            ids += more_ids
            log_probs += more_log_probs
            length = self._length(ids)
            del ids[length:], log_probs[length:]
            stopped = rules.ends(ids)
        if rules.grammar is not None and not _is_within(rules.grammar, ids):
            stopped = False
        return rules.answer(request, ids, log_probs, -sum(log_probs), stopped=stopped)

    def _body(self, request: Request, written: list[int], limit: int) -> Json:
        stops = self.rules.stops
        body = NEUTRAL | _held_to(self.rules.grammar)
        body |= {"prompt": request.prompt + written, "max_tokens": limit - len(written)}
        body |= {"stop_token_ids": stops.token_ids, "stop": stops.strings[:MAX_STOP_STRINGS]}
        if request.seed is None:
            return body | {"temperature": 0.0}
        sampling = self.sampling
        body |= {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
        return body | {"seed": derive_seed(request.seed, len(written))}

    def _length(self, ids: list[int]) -> int:
        """Count the tokens up to the first stop, which a server may have missed."""
        stops, tokeniser = self.rules.stops, self.rules.tokeniser
        length = next((count for count, token in enumerate(ids, 1) if token in stops.token_ids), len(ids))

        def has_a_string(count: int) -> bool:
            text = tokeniser.decode(ids[:count])
            return any(string in text for string in stops.strings)

        if stops.strings and has_a_string(length - 1):
            return bisect.bisect_left(range(length), True, key=has_a_string)
        return length


async def score(ids: list[int], complete: Complete) -> list[float]:
    """Return a server's log-probability of each token but the first, and require those that it draws from."""
    forced = {"max_tokens": 1, "allowed_token_ids": ids[:1]}
    choice = await complete(NEUTRAL | forced | {"prompt": ids, "prompt_logprobs": 0})
    with reading(PATH):
        places = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        log_probs = [float(place[str(token)]["logprob"]) for token, place in places]
        is_certain = abs(choice["logprobs"]["token_logprobs"][0]) < 1e-6
    if not is_certain:
        raise UnsuitableError("reports raw log-probabilities, which are not what it draws from")
    return log_probs


async def require_same_masks(grammar: Grammar, prompt: list[int], vocabulary: int, complete: Complete) -> None:
    """Have a server walk through a grammar, and compare the tokens that it lists on its way with our masks."""
    body = NEUTRAL | _held_to(grammar) | {"stop_token_ids": grammar.stop_token_ids, "logprobs": MAX_LISTED}
    body |= {"prompt": prompt, "max_tokens": CHECKED_TOKENS, "temperature": TEMPERATURES[1], "seed": 0}
    choice = await complete(body)
    ids, _ = _drawn(choice, body, vocabulary)
    with reading(PATH):
        possible = [
            [int(name.removeprefix("token_id:")) for name, log_prob in place.items() if log_prob > IMPOSSIBLE]
            for place in choice["logprobs"]["top_logprobs"]
        ]
    for tokens, mask in zip(possible, grammar.masks_along(ids), strict=False):
        count = int.from_bytes(mask, "little").bit_count()
        if len(tokens) < min(count, MAX_LISTED) or not all(_allows(mask, token) for token in tokens):
            raise UnsuitableError(
                f"allows other tokens than {grammar.name} does. Add --structured-outputs-config.backend guidance, "
                "and leave out any --reasoning-parser"
            )


def _held_to(grammar: Grammar | None) -> Json:
    return {} if grammar is None else {"structured_outputs": {"grammar": grammar.portable}}


def _drawn(choice: Any, body: Json, vocabulary: int) -> tuple[list[int], list[float]]:
    """Return the tokens of a reply, and their log-probabilities."""
    with reading(PATH):
        ids = list(choice["token_ids"])
        log_probs = [float(log_prob) for log_prob in choice["logprobs"]["token_logprobs"]]
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerError("aborted an answer")
        if choice["prompt_token_ids"] != body["prompt"]:
            raise ServerError("answered another prompt")
    are_tokens = all(type(token) is int and 0 <= token < vocabulary for token in ids)
    if not are_tokens or not 0 < len(ids) == len(log_probs) <= body["max_tokens"]:
        raise ServerError("sent tokens that cannot be an answer")
    if not all(math.isfinite(log_prob) and IMPOSSIBLE < log_prob < 1e-3 for log_prob in log_probs):
        raise ServerError("sent log-probabilities that cannot be")
    return ids, log_probs


def _is_within(grammar: Grammar, ids: list[int]) -> bool:
    """Whether an answer has met no dead end. One with a forbidden token is refused, since it could not be scored."""
    cursor = grammar.cursor()
    is_within = True
    for token in ids:
        if not _allows(cursor.mask(), token):
            raise ServerError(f"drew a token that {grammar.name} forbids")
        is_within &= not cursor.is_dead_end
        cursor.advance(token)
    return is_within


def _allows(mask: bytes, token: int) -> bool:
    return 0 <= token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
