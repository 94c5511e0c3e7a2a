"""One peer on one workload, in the peer's own environment. It takes turns with ours.

python benchmarks/peers/speed_peers.py WORKLOAD FILE UPDATES SETTINGS_AS_JSON
"""

import json
import sys
from pathlib import Path

import torch

from harness import workloads as w
from harness.turns import training_begins, update_ended

PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}


def train(trainer, note_update=update_ended):
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments, **keywords):
            training_begins()

        def on_step_end(self, *arguments, **keywords):
            note_update()

    trainer.add_callback(Clock())
    trainer.train()


def load(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def rows(file):
    from datasets import Dataset

    return Dataset.from_list(json.loads(file.read_text()))


def split(total, batch):
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": total // batch}


def sft(file, updates, batch, model=w.SMOL, adapter=None, **others):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(file.parent, max_steps=updates, learning_rate=1e-4, **split(w.ROWS, batch), **PLAIN, **others)
    train(SFTTrainer(load(model), settings, train_dataset=rows(file), peft_config=adapter))


def lora(**others):
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules=w.PROJECTIONS, task_type="CAUSAL_LM", **others)


def experts(file, updates, batch, **others):
    sft(file, updates, batch, w.GRANITE, lora(target_parameters=w.EXPERTS), **others)


def dpo(file, updates, batch, **others):
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(file.parent, max_steps=updates, learning_rate=2e-5, **split(w.ROWS, batch), **PLAIN, **others)
    train(DPOTrainer(load(w.SMOL), args=settings, train_dataset=rows(file), peft_config=lora()))


def grpo_settings(file, updates, batch, new_tokens, **others):
    from trl import GRPOConfig

    lengths = {"max_completion_length": new_tokens, "generation_kwargs": {"min_new_tokens": new_tokens}}
    others |= {"max_steps": updates, "learning_rate": 2e-5, "num_generations": w.GENERATIONS, **lengths}
    return GRPOConfig(file.parent, **split(w.GENERATIONS, batch), **PLAIN, **others)


def grpo(file, updates, batch, new_tokens=w.GRPO_TOKENS, rollout_func=None, model=w.SMOL, **others):
    from trl import GRPOTrainer

    settings = grpo_settings(file, updates, batch, new_tokens, **others)
    extras = {"train_dataset": rows(file), "peft_config": lora(), "rollout_func": rollout_func}
    train(GRPOTrainer(load(model), w.reward, settings, **extras))


def images(file, updates, batch, model=w.SMOLVLM, **others):
    """The adapter leaves the tower alone, and the processor neither enlarges the picture nor splits it."""
    from datasets import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import GRPOTrainer

    unsplit = {"do_image_splitting": False, "size": {"longest_edge": w.PICTURE_SIDE}}
    processor = AutoProcessor.from_pretrained(model, padding_side="left", **unsplit)
    network = AutoModelForImageTextToText.from_pretrained(model, dtype="float32")
    adapter = lora(exclude_modules=r".*(vision_model|connector)\..*")
    settings = grpo_settings(file, updates, batch, w.PICTURE_ANSWER_TOKENS, **others)
    dataset = rows(file).cast_column("image", Image())
    train(GRPOTrainer(network, w.reward, settings, dataset, processing_class=processor, peft_config=adapter))


def uneven(file, updates, batch, continuous=False, new_tokens=w.UNEVEN_TOKENS, **others):
    """`continuous` switches continuous batching on: true for its defaults, or else its settings."""
    from trl import GRPOConfig, GRPOTrainer

    lengths = []

    def reward(completion_ids, **columns):
        lengths.extend(map(len, completion_ids))
        return w.uneven_reward(completion_ids)

    def note_update():
        assert len(lengths) == answers  # continuous batching only logs the requests that it loses
        update_ended(tokens=sum(lengths))
        lengths.clear()

    dataset = rows(file)
    answers = len(dataset) * w.GENERATIONS
    others |= {"max_steps": updates, "learning_rate": 2e-5, "num_generations": w.GENERATIONS}
    if continuous:
        others["use_transformers_continuous_batching"] = True
        others["transformers_continuous_batching_config"] = None if continuous is True else continuous
    settings = GRPOConfig(file.parent, max_completion_length=new_tokens, **split(answers, batch), **PLAIN, **others)
    train(GRPOTrainer(load(w.SMOL), reward, settings, train_dataset=dataset, peft_config=lora()), note_update)


def play(prompts, trainer):
    """Call TRL's own generation on the whole history at each turn, as its tool loop does."""
    tokenizer = trainer.processing_class
    starts = tokenizer(prompts)["input_ids"]
    written, masks = [[] for _ in prompts], [[] for _ in prompts]
    for turn in range(w.TURNS):
        histories = [start + ids for start, ids in zip(starts, written, strict=True)]
        answers = trainer._generate_single_turn(histories, None, {}, 1)[0]
        for ids, mask, answer in zip(written, masks, answers, strict=True):
            seen = tokenizer.encode(w.observation(str(ids + answer))) if turn < w.TURNS - 1 else []
            ids += answer + seen
            mask += [1] * len(answer) + [0] * len(seen)
    return {"prompt_ids": starts, "completion_ids": written, "logprobs": None, "env_mask": masks}


def agent(file, updates, batch, **others):
    grpo(file, updates, batch, w.TURN_TOKENS, play, **others)


def hybrid(file, updates, batch, **others):
    grpo(file, updates, batch, model=file.with_name("hybrid"), **others)


def ppo(file, updates, batch, **others):
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(w.GPT2, padding_side="left", pad_token="<|endoftext|>")
    policy, reference = load(w.GPT2), load(w.GPT2)
    critic = AutoModelForSequenceClassification.from_pretrained(w.GPT2, num_labels=1, dtype="float32")
    # It takes only a model as its reward, so it gets one too small to cost anything.
    tiny = type(policy.config)(n_embd=4, n_layer=1, n_head=1, num_labels=1)
    free = AutoModelForSequenceClassification.from_config(tiny)
    prompts = Dataset.from_dict({"input_ids": [tokenizer.encode(w.PPO_PROMPT)] * w.PPO_ANSWERS})
    others |= {"total_episodes": w.PPO_ANSWERS * updates, "response_length": w.PPO_TOKENS, "learning_rate": 1e-5}
    others |= {"num_ppo_epochs": 1, "num_sample_generations": 0}
    settings = PPOConfig(str(file.parent), **split(w.PPO_ANSWERS, batch), **PLAIN, **others)
    train(PPOTrainer(settings, tokenizer, policy, reference, free, prompts, critic, eval_dataset=prompts))


def torchrl_update(file, compiled, whole_step, device="cpu"):
    """The transitions, and a function that makes one update on a batch of them."""
    import numpy as np
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import MLP, ProbabilisticActor
    from torchrl.objectives import DiscreteIQLLoss, SoftUpdate

    def network(outputs, key):
        layers = MLP(w.FEATURES, outputs, 2, w.HIDDEN, torch.nn.ReLU).to(device)
        return TensorDictModule(layers, ["observation"], [key])

    categorical = torch.distributions.Categorical
    actor = ProbabilisticActor(network(w.ACTIONS, "logits"), ["logits"], distribution_class=categorical)
    critics = network(w.ACTIONS, "state_action_value"), network(1, "state_value")
    settings = {"action_space": "categorical", "loss_function": "l2", "temperature": 3.0, "expectile": 0.7}
    losses = DiscreteIQLLoss(actor, *critics, **settings)
    losses.make_value_estimator(gamma=0.99)
    losses.to(device)
    targets = SoftUpdate(losses, tau=0.005)
    optimizer = torch.optim.AdamW(losses.parameters(), 3e-4, weight_decay=1e-4, fused=True, capturable=device == "cuda")
    log = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    never = torch.zeros(len(log["obs"]), 1, dtype=torch.bool)
    after = {
        "observation": log["next_obs"],
        "reward": log["rewards"].float()[:, None],
        "done": never,
        "terminated": never,
    }
    data = TensorDict({"observation": log["obs"], "action": log["actions"], "next": after}, [len(never)]).to(device)

    def loss(batch):
        parts = losses(batch)
        return parts["loss_actor"] + parts["loss_qvalue"] + parts["loss_value"]

    def update(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()

    if whole_step:
        update = torch.compile(update)
    elif compiled:
        loss = torch.compile(loss)
    return data, update


def iql(file, updates, compiled, whole_step=False):
    data, update = torchrl_update(file, compiled, whole_step)
    training_begins()
    for _ in range(updates):
        update(data[torch.randint(len(data), (w.BATCH,))])
        update_ended()


if __name__ == "__main__":
    name, file, updates, settings = sys.argv[1:]
    settings = json.loads(settings)
    if settings.pop("tuned", False):  # what our command line does for itself
        torch.set_flush_denormal(True)
    globals()[name.split("-")[0]](Path(file), int(updates), **settings)
