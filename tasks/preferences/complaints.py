"""A generated task with preferences: reply to a customer's complaint. A reply's true quality can be measured."""

import random
import re
from collections.abc import Iterator

from litpolicy.runtime.types import Json

THINGS = (
    "backpack bike blender camera chair clock coat desk drill fan guitar heater helmet jacket kettle keyboard ladder "
    "lamp mirror monitor oven phone printer radio router scooter sofa speaker tent toaster umbrella watch"
).split()
FAULTS = (
    *("arrived broken", "stopped working", "has a crack in it", "is the wrong colour", "never arrived"),
    *("is missing a part", "fell apart in a day", "smells of smoke", "came with a dent", "makes a loud noise"),
)
COMPLAINTS = (
    "My {thing} {fault}.",
    "The {thing} I bought from you {fault}.",
    "I ordered a {thing} last week, and it {fault}.",
    "Hello, your {thing} {fault}. What now?",
)
# Each part comes short and long in both kinds, so that length does not tell a good reply from a bad one.
APOLOGIES = (
    *("Sorry!", "I'm sorry to hear that.", "I apologize for the trouble.", "We are so sorry about your {thing}."),
    "I'm really sorry that your {thing} {fault}.",
)
OTHER_OPENINGS = (
    *("Hello!", "I'm glad that you asked.", "I understand your concern.", "Thank you for writing about your {thing}."),
    "It sounds like your {thing} {fault}.",
)
REMEDIES = (
    *("We will replace it.", "You will get a full refund.", "I can send you a replacement {thing}."),
    *("Would you like a refund?", "We can replace the {thing} or refund your money."),
)
OTHER_ENDINGS = (
    *("That can happen.", "Please check the manual.", "I can give you some tips for your {thing}."),
    *("Can you tell me more?", "There could be a few reasons for this problem."),
)


def pairs(count: int, seed: int) -> Iterator[Json]:
    """Yield complaints, each with two replies of unlike quality."""
    rng = random.Random(seed)
    for _ in range(count):
        words = {"thing": rng.choice(THINGS), "fault": rng.choice(FAULTS)}
        replies = ["", ""]
        while quality(replies[0]) <= quality(replies[1]):
            replies = [_reply(rng).format(**words) for _ in replies]
        prompt = [{"role": "user", "content": rng.choice(COMPLAINTS).format(**words)}]
        yield {"prompt": prompt, "chosen": replies[0], "rejected": replies[1]}


def _reply(rng: random.Random) -> str:
    return f"{rng.choice([*APOLOGIES, *OTHER_OPENINGS])} {rng.choice([*REMEDIES, *OTHER_ENDINGS])}"


def quality(reply: str) -> float:
    """Give a half for an apology, and a half for offering a refund or a replacement."""
    found = [re.search(pattern, reply, re.IGNORECASE) for pattern in (r"\b(sorry|apolog)", r"\b(refund|replac)")]
    return sum(map(bool, found)) / 2
