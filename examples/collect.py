"""Collect rewarded episodes in a plain script, with no Trainer and no LightningModule.

python collect.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from litpolicy.rollouts import AgentSettings, Collector, CollectorSettings, Example, LanguageModel, LocalSampler, World


class GuessTheNumber:
    def reset(self, secret):
        self.secret = str(secret)

    def step(self, text):
        """Return the next observation, the reward, and whether the episode is over."""
        return ("", 1.0, True) if self.secret in text else ("No. Guess again.", -0.1, False)


lm = LanguageModel.from_pretrained(sys.argv[1])
world = World(AgentSettings(environment=GuessTheNumber, max_turns=3))
collector = Collector(LocalSampler(lm), lm.tokeniser, world=world, settings=CollectorSettings(max_new_tokens=16))
question = [{"role": "user", "content": "Guess my number. It is from 1 to 5."}]
prompts = [Example(question, columns={"secret": secret}) for secret in (2, 5)]
for group in collector.collect(prompts, seeds=[[1, 2, 3], [4, 5, 6]]):
    for sample in group:
        print(f"reward {sample.reward.total:+.1f} in {sample.length} tokens: {sample.answer.text!r}")
