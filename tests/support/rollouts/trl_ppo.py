"""Run TRL 1.12's PPO update on a given rollout and weights, in a process that imports that release.

python trl_ppo.py JOB.pt RESULT.pt
"""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

job = torch.load(sys.argv[1])
steps, found = job["steps"], {"gradients": []}
prompts, completions, scores = (torch.tensor(column) for column in zip(*steps[0]["samples"], strict=True))
rows = torch.cat([prompts, completions], 1)

tokenizer = AutoTokenizer.from_pretrained("model")
tokenizer.pad_token_id = next(token for token in range(len(tokenizer)) if token not in rows)
policy, reference = (AutoModelForCausalLM.from_pretrained("model") for _ in range(2))
critic, judge = (AutoModelForSequenceClassification.from_pretrained("model", num_labels=1) for _ in range(2))
critic.score = torch.nn.Linear(critic.score.in_features, 1)
named = dict(policy.named_parameters())
if job["shared"]:
    critic.model = policy.model
else:
    named |= dict(critic.model.named_parameters("critic.backbone.model"))
named |= dict(critic.score.named_parameters("critic.head"))


def load(step):
    for name, weight in named.items():
        weight.data.copy_(step["weights"][name])


class Recorder(torch.optim.SGD):
    def step(self, closure=None):
        found["gradients"].append({name: weight.grad.clone() for name, weight in named.items()})
        load(steps[len(found["gradients"]) % len(steps)])


def generated(model, *_):
    return rows, model(rows).logits[:, prompts.shape[1] - 1 : -1] / job["settings"]["temperature"]


own_reward, own_whiten = ppo_trainer.get_reward, ppo_trainer.masked_whiten
ppo_trainer.batch_generation = generated
ppo_trainer.get_reward = lambda model, *rest: (None, scores, None) if model is judge else own_reward(model, *rest)
ppo_trainer.masked_whiten = lambda values, mask: own_whiten(found.setdefault("advantages", values), mask)

load(steps[0])
plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
sizes = {"per_device_train_batch_size": len(rows), "total_episodes": len(rows), "num_ppo_epochs": len(steps)}
settings = PPOConfig("trl", **plain, **sizes, **job["settings"], num_sample_generations=0)
data = Dataset.from_dict({"input_ids": prompts.tolist()})
optimizers = Recorder(named.values()), None
trainer = PPOTrainer(
    settings, tokenizer, policy, reference, judge, data, critic, eval_dataset=data, optimizers=optimizers
)
trainer.train()
torch.save({**found, "logs": trainer.state.log_history[0]}, sys.argv[2])
