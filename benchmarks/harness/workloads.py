"""The jobs that speed is measured on: their data, our command line, and the arithmetic that each needs."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "time year people way day man thing woman life child world school state family student group country".split()
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PPO_PROMPT = '{"vars": ["x_1"], "ops": ["+", "sin"], "cons": null, "expr": "'  # 22 tokens
ROWS, GENERATIONS, GRPO_TOKENS, PPO_ANSWERS, PPO_TOKENS = 8, 8, 64, 16, 20
TURNS, TURN_TOKENS, OBSERVATION_TOKENS = 4, 16, 40
QUESTIONS, UNEVEN_TOKENS = 16, 256
PICTURE_SIDE, PICTURE_ANSWER_TOKENS = 512, 16
FEATURES, ACTIONS, HIDDEN, BATCH = 256, 8, 256, 512
COMMON = ("--data.val_fraction=0", "--data.test_fraction=0", "--trainer.accelerator=cpu", "--trainer.precision=32-true")

# Weights that a token is multiplied by: in the layers, and in the output head.
SMOL_BODY, SMOL_HEAD, SMOL_LORA = 106_168_320, 28_311_552, 4_884_480
GPT2_BODY, GPT2_HEAD = 84_934_656, 38_597_376
GRANITE_BODY, GRANITE_HEAD, GRANITE_LORA = 378_273_792, 50_334_720, 13_762_560  # with 8 of its 32 experts


@dataclass(frozen=True)
class Workload:
    write: object  # (folder, updates) -> the data file
    line: tuple  # our flags
    flops: float  # in the matrix products of an update's training, with each distinct token computed once
    decoded_bytes: float = 0  # of weights that its sampling must read
    turn: int = 1  # updates that are timed together
    write_model: object = None  # (folder) -> the model, where it is not one that downloads
    per_token: bool = False  # whether times are divided by the tokens that were sampled, since their number varies

    def prepare(self, folder, updates):
        """Write the data for that many updates, and any model. Returns the data file, and our flags for a run there."""
        file = self.write(folder, updates)
        model = () if self.write_model is None else (f"--model.model_name_or_path={self.write_model(folder)}",)
        return file, (*self.line, *model, *COMMON, f"--data.path={file}", f"--trainer.default_root_dir={folder}")

    @property
    def unit(self):
        """The name and the scale of the unit in which an update's time is shown."""
        if self.per_token:
            return " ms/token", 1e3
        return (" ms", 1e3) if self.turn > 1 else (" s", 1)


def words(rng, count):
    """Each word is one token."""
    return "".join(f" {rng.choice(WORDS)}" for _ in range(count))


def uneven_reward(completion_ids, **columns):
    """Free, and different for every answer, so that no pass is skipped."""
    assert all(completion_ids)
    return [sum(ids) % 9973 / 9973 for ids in completion_ids]


def reward(completion_ids, **columns):
    """The same, for answers that must all be of one length."""
    assert len({len(ids) for ids in completion_ids}) == 1, [len(ids) for ids in completion_ids]
    return uneven_reward(completion_ids)


def observation(text):
    """Different after every different turn."""
    return words(random.Random(text), OBSERVATION_TOKENS)


class Observer:
    def reset(self):
        self.said = ""

    def step(self, text):
        self.said += text
        return observation(self.said), None, False


def rows(make, per_update):
    def write(folder, updates):
        rng = random.Random(0)
        (folder / "rows.json").write_text(json.dumps([make(rng) for _ in range(per_update * updates)]))
        return folder / "rows.json"

    return write


def about(rng, count):
    return words(rng, round(count * rng.uniform(0.9, 1.1)))


def short_row(rng):
    return {"prompt": about(rng, 140), "completion": about(rng, 59)}


def schema_row(rng):
    schema, question = words(random.Random(1), 365), about(rng, 20)
    prompt = [{"role": "system", "content": schema}, {"role": "user", "content": question}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": about(rng, 24)}]}


def schema_pair(rng):
    answers = {side: [{"role": "assistant", "content": words(rng, 24)}] for side in ("chosen", "rejected")}
    return {"prompt": schema_row(rng)["prompt"], **answers}


def questions(folder, updates):
    """The first questions of GSM8K. They are one batch, so every update of either side has the same."""
    source = Path(os.environ.get("LITPOLICY_TEST_DATA", ""), "gsm8k/train.jsonl")
    if not source.is_file():
        raise SystemExit("Set LITPOLICY_TEST_DATA to a folder that holds gsm8k/train.jsonl.")
    asked = [json.loads(line)["question"] for line in source.read_text("utf-8").splitlines()[:QUESTIONS]]
    (folder / "rows.json").write_text(json.dumps([{"prompt": [{"role": "user", "content": one}]} for one in asked]))
    return folder / "rows.json"


def pictures(folder, updates):
    """A question about a new picture for each update, so that nothing which an earlier update encoded is of use."""
    import numpy as np
    from PIL import Image

    asked = []
    for update in range(updates):
        blocks = np.random.default_rng(update).integers(256, size=(16, 16, 3), dtype=np.uint8)
        file = folder / f"{update}.png"
        Image.fromarray(blocks).resize((PICTURE_SIDE, PICTURE_SIDE)).save(file)
        asked.append({"prompt": [{"role": "user", "content": "What does this picture show?"}], "image": str(file)})
    (folder / "rows.json").write_text(json.dumps(asked))
    return folder / "rows.json"


def hybrid_model(folder):
    """Random weights in Qwen3.5's layout, at SmolLM2-135M's width: three layers of linear attention to one of full."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": 49152}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True}
    shape |= {f"linear_num_{part}_heads": 8 for part in ("key", "value")}
    shape |= {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
    shape["layer_types"] = [*["linear_attention"] * 3, "full_attention"] * 6
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **shape)).save_pretrained(folder / "hybrid")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "hybrid")
    return folder / "hybrid"


def transitions(folder, updates):
    import numpy as np

    rng, count = np.random.default_rng(0), 40 * BATCH
    states = rng.normal(size=(2, count, FEATURES)).astype(np.float32)
    arrays = {"actions": rng.integers(ACTIONS, size=count), "rewards": rng.normal(size=count)}
    np.savez(folder / "log.npz", obs=states[0], next_obs=states[1], timeouts=np.arange(count) % 100 == 99, **arrays)
    return folder / "log.npz"


SFT = ("--config=sft.yaml", "--data=TextData", f"--data.batch_size={ROWS}", "--model.lr=1e-4")
RL = ("--data=TextData", f"--model.rewards={__file__}:reward", "--model.stop_token_ids=[]")
GRPO = (
    *("--config=grpo.yaml", *RL, "--data.batch_size=1", f"--model.lora.target_modules={PROJECTIONS}"),
    *(f"--model.max_new_tokens={GRPO_TOKENS}", f"--model.num_generations={GENERATIONS}", "--model.temperature=1"),
    *("--model.max_resamples=0", "--model.lr=2e-5"),
)
AGENT = (
    *GRPO,
    *(
        f"--model.environment={__file__}:Observer",
        f"--model.max_turns={TURNS}",
        f"--model.max_new_tokens={TURN_TOKENS}",
    ),
)
UNEVEN = (
    *GRPO,
    *(f"--model.rewards={__file__}:uneven_reward", "--model.stop_token_ids=null"),
    *(f"--data.batch_size={QUESTIONS}", f"--model.max_new_tokens={UNEVEN_TOKENS}"),
)
IMAGES = (
    *GRPO,
    *(f"--model.model_name_or_path={SMOLVLM}", f"--data.max_image_size={PICTURE_SIDE}"),
    f"--model.max_new_tokens={PICTURE_ANSWER_TOKENS}",
)
PPO = (
    *("--config=ppo.yaml", *RL, f"--data.batch_size={PPO_ANSWERS}", f"--model.max_new_tokens={PPO_TOKENS}"),
    *("--model.ppo_epochs=1", "--model.temperature=0.7", "--model.num_minibatches=1", "--model.kl_coef=0.05"),
    "--model.lr=1e-5",
)
DPO = (
    "--config=dpo.yaml",
    f"--data.batch_size={ROWS}",
    f"--model.lora.target_modules={PROJECTIONS}",
    "--model.lr=2e-5",
)
IQL = (
    *("--config=iql_logs.yaml", f"--model.hidden_dim={HIDDEN}", f"--data.batch_size={BATCH}", "--model.lr=3e-4"),
    *("--model.tau=0.005", "--model.plain=true", "--model.policy_update_freq=1"),
)

# A product costs 2 operations for each weight and token. Backward adds as much for the input, and again for the weight.
_grpo = (400 + 8 * 63) * (4 * SMOL_BODY + 6 * SMOL_LORA) + 8 * 64 * 4 * SMOL_HEAD
_agent = (400 + 8 * 183) * (4 * SMOL_BODY + 6 * SMOL_LORA) + 8 * 64 * 4 * SMOL_HEAD
_ppo = (22 + 16 * 19) * 8 * GPT2_BODY + 16 * 20 * 8 * GPT2_HEAD  # the reference's pass too
_dpo = (373 + 8 * 75) * (6 * SMOL_BODY + 8 * SMOL_LORA) + 16 * 25 * 6 * SMOL_HEAD  # the reference's pass too
_HYBRID_BODY = 24 * 3 * 576 * 1536 + 18 * 576 * 5 * 512 + 6 * 576 * (3 * 576 + 2 * 192)
_hybrid = (400 + 8 * 63) * 4 * _HYBRID_BODY + 8 * 64 * 4 * SMOL_HEAD
WORKLOADS = {
    "sft-short": Workload(rows(short_row, ROWS), SFT, 6 * 8 * (199 * SMOL_BODY + 60 * SMOL_HEAD)),
    "sft-schema": Workload(rows(schema_row, ROWS), SFT, 6 * ((373 + 8 * 50) * SMOL_BODY + 8 * 25 * SMOL_HEAD)),
    "grpo": Workload(
        rows(lambda rng: {"prompt": words(rng, 400)}, 1), GRPO, _grpo, 4 * GRPO_TOKENS * (SMOL_BODY + SMOL_HEAD)
    ),
    "agent": Workload(
        rows(lambda rng: {"prompt": words(rng, 400)}, 1), AGENT, _agent, 4 * 64 * (SMOL_BODY + SMOL_HEAD)
    ),
    "hybrid": Workload(
        rows(lambda rng: {"prompt": words(rng, 400)}, 1),
        GRPO,
        _hybrid,
        4 * GRPO_TOKENS * (_HYBRID_BODY + SMOL_HEAD),
        write_model=hybrid_model,
    ),
    "ppo": Workload(
        rows(lambda rng: {"query": PPO_PROMPT}, PPO_ANSWERS), PPO, _ppo, 4 * PPO_TOKENS * (GPT2_BODY + GPT2_HEAD)
    ),
    "dpo": Workload(rows(schema_pair, ROWS), DPO, _dpo),
    "iql": Workload(transitions, IQL, 26 * 2 * BATCH * HIDDEN**2, turn=100),  # 14 products forward, 12 backward
    "uneven": Workload(questions, UNEVEN, 0, per_token=True),
    "images": Workload(pictures, IMAGES, 0),  # the tower runs within the sampling, so no share of a limit is given
    "experts": Workload(
        rows(short_row, ROWS),
        (*SFT, f"--model.model_name_or_path={GRANITE}", "--model.lora.r=16"),
        8 * (199 * (4 * GRANITE_BODY + 6 * GRANITE_LORA) + 60 * 4 * GRANITE_HEAD),
    ),
}
USUAL = [name for name in WORKLOADS if name not in ("uneven", "experts")]  # which need data, and much memory
