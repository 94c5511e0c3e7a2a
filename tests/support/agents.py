"""Tools and environments that tests name on the command line, and a way to play episodes from a script."""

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


class Uneven:
    """Episodes of unlike lengths, with a reward at each step, whose steps finish in any order."""

    def reset(self, number, seed):
        self.left = 2 + (number + seed) % 3
        return f" ({self.left})"

    def step(self, text):
        time.sleep(random.random() / 100)
        self.left -= 1
        return f"heard {len(text)}" + "!" * self.left, sum(map(ord, text)) % 7 / 7, self.left == 0


def agent_line(algorithm="grpo", template=CHATML, environment="support.agents.Uneven", **model):
    line = {"grpo": grpo_line, "ppo": ppo_line}[algorithm](
        save_model(template=template, **model), write_rows(prompts())
    )
    return *line, f"--model.environment={environment}"


def play(tokeniser, scripts, prompt=None, context=100_000, columns=None, encode=None, **settings):
    """Play one episode for each script, which lists what the model writes. Returns the games and the seconds waited."""
    world = World(AgentSettings(**settings), Importer(lambda: tokeniser.tokenizer))
    reader = ReplyReader(tokeniser)
    example = Example(chat("go") if prompt is None else prompt, columns=columns or {})
    games = [Episode(world, reader, example, context) for _ in scripts]
    stops = Stops(10**6, tokeniser.stop_token_ids, [])
    encode = encode or (lambda text: tokeniser.tokenizer.encode(text, add_special_tokens=False))

    def write(game, script):
        ids = encode(script[min(len(game.turns), len(script) - 1)])
        texts = [stops.text(ids, tokeniser, special=special) for special in (True, False)]
        answer = Answer(*texts, ids[-1] in stops.token_ids, ids, [0.0] * len(ids))
        return replace(answer, parts=tokeniser.parted(game.history.ids, texts[0]))

    def sample(requests):
        return [write(game, script) for game, script in zip(games, scripts, strict=True) if game.ending is None]

    parallel = world.settings.parallel_tools
    loop.start(games, [0] * len(games), parallel=parallel)
    return games, loop.play(games, [None] * len(games), sample, parallel=parallel)
