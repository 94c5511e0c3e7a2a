"""Tools and environments that tests name on the command line, and a way to play episodes from a script."""

import itertools
import random
import time
from dataclasses import replace

from litpolicy.lm.sampling.requests import Answer, Stops
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts import loop
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.dialogue.replies import ReplyReader
from litpolicy.rollouts.episode import Episode
from litpolicy.rollouts.user_code.importing import Importer
from support.models import CHATML, chat, grpo_line, ppo_line, prompts, save_model, write_rows

# Shows only the first character of the model's earlier turns, but for its latest.
REWRITING = CHATML.replace(
    "{{ m.content }}", "{{ m.content[:1] if m.role == 'assistant' and loop.revindex > 2 else m.content }}"
)


class Secret:
    """The first observation says which half of the alphabet the second turn must be from."""

    def reset(self, number):
        self.side, self.turn = number % 2, 0

    def step(self, text):
        self.turn += 1
        if self.turn == 1:
            return (" yes", " no")[self.side], 0.0, False
        return "", float(bool(text) and ord(text[0]) % 2 == self.side), True


class TwoTurns:
    """Pays for each turn that starts with a character of ASCII, which a random model soon learns."""

    def reset(self):
        self.turn = 0

    def step(self, text):
        self.turn += 1
        return f"turn {self.turn}", (bool(text) and text[0].isascii()) / 2, self.turn == 2


class Uneven:
    """Episodes of unlike lengths, with a reward at each step, whose steps finish in any order."""

    def reset(self, number, seed):
        self.left = 2 + (number + seed) % 3
        return f" ({self.left})"

    def step(self, text):
        time.sleep(random.random() / 100)
        self.left -= 1
        return f"heard {len(text)}" + "!" * self.left, sum(map(ord, text)) % 7 / 7, self.left == 0


def agent_line(algorithm="grpo", template=CHATML, environment="support.rollouts.agents.Uneven", **model):
    line = {"grpo": grpo_line, "ppo": ppo_line}[algorithm](
        save_model(template=template, **model), write_rows(prompts())
    )
    return *line, f"--model.environment={environment}"


def play(tokeniser, scripts, prompt=None, context=100_000, columns=None, encode=None, **settings):
    """Play one episode for each script, which lists what the model writes. Returns those and the seconds waited."""
    world = World(AgentSettings(**settings), Importer(lambda: tokeniser.tokenizer))
    reader = ReplyReader(tokeniser)
    example = Example(chat("go") if prompt is None else prompt, columns=columns or {})
    episodes = [Episode(world, reader, example, context) for _ in scripts]
    stops = Stops(10**6, tokeniser.stop_token_ids, [])
    encode = encode or (lambda text: tokeniser.tokenizer.encode(text, add_special_tokens=False))

    sampler = Scripted(tokeniser, scripts, stops, encode)
    parallel = world.settings.parallel_tools
    loop.start(episodes, [0] * len(episodes), tokeniser, parallel=parallel)
    return episodes, loop.play(episodes, [None] * len(episodes), sampler, parallel=parallel)


class Scripted:
    """A sampler that writes the next line of each episode's script, and repeats the last."""

    def __init__(self, tokeniser, scripts, stops, encode):
        self.tokeniser, self.stops, self.encode = tokeniser, stops, encode
        self.lines = [itertools.chain(script, itertools.repeat(script[-1])) for script in scripts]

    def submit(self, requests):
        self.requests = requests

    def results(self):
        return {number: self.write(next(self.lines[number]), asked.prompt) for number, asked in self.requests.items()}

    def write(self, line, prompt):
        ids = self.encode(line)
        texts = [self.stops.text(ids, self.tokeniser, special=special) for special in (True, False)]
        answer = Answer(*texts, ids[-1] in self.stops.token_ids, ids, [0.0] * len(ids))
        return replace(answer, parts=self.tokeniser.parted(prompt, texts[0]))
