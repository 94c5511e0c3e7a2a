"""DPO, KTO and the reward model against TRL, and against plain loops written here."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from lightning.pytorch import Callback, Trainer
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from litpolicy.data.text.tokens import Pair, Row
from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import DPO, KTO, RewardModel
from litpolicy.lightning_modules.dpo import preference_loss
from litpolicy.lightning_modules.language.preferences.mismatching import partners
from litpolicy.lightning_modules.language.preferences.pieces import pair_pieces
from litpolicy.lm.engine import Engine
from litpolicy.lm.packing import Tokens
from support.models import chat, chats, config, pairs, save_model, sft_line, thumbs, tokenizer, write_rows
from support.running import QUIET, fit

PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
STRINGS = [
    {"prompt": f"say {i // 2}:", "chosen": " yes" * (1 + i % 3), "rejected": " no" * (1 + i % 2)} for i in range(6)
]


class Watch(Callback):
    """Keeps the last step's weights and gradients."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name.removeprefix("model."): p for name, p in module.named_parameters() if p.requires_grad}
        self.weights = {name: weight.detach().clone() for name, weight in trained.items()}
        self.gradients = {name: weight.grad.clone() for name, weight in trained.items()}


def train(module, rows, steps=2, accumulate=1):
    """Each step has all the rows. After the first, the policy differs from its reference."""
    seen = Watch()
    data = TextData(write_rows(rows), batch_size=len(rows) // accumulate, val_fraction=0, test_fraction=0)
    options = {"max_steps": steps, "accumulate_grad_batches": accumulate, "log_every_n_steps": 1, **QUIET}
    Trainer(callbacks=[seen], accelerator="cpu", **options).fit(module, datamodule=data)
    return module.record.results["train"], seen


def peer_loss(peer):
    loss = peer.compute_loss(peer.model, next(iter(peer.get_train_dataloader())))
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in peer.model.named_parameters()}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["sigmoid"]},
        {"loss_type": ["ipo"], "beta": 0.5},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid_norm"], "beta": 2.0},
        {"loss_type": ["sft"]},
        {"loss_type": ["sigmoid", "sft", "ipo"], "loss_weights": [0.8, 0.3, 0.02]},
    ],
    ids=lambda settings: "+".join(settings["loss_type"]),
)
def test_each_dpo_loss_and_its_gradient_equal_trl(settings):
    from trl import DPOConfig, DPOTrainer

    save_model()
    ours, seen = train(DPO("model", lr=1e-3, **settings), STRINGS)
    policy, reference = (AutoModelForCausalLM.from_pretrained("model") for _ in range(2))
    policy.load_state_dict(seen.weights)
    arguments = DPOConfig("trl", per_device_train_batch_size=6, **settings, **PLAIN)
    peer = DPOTrainer(policy, reference, arguments, train_dataset=Dataset.from_list(STRINGS))
    loss, gradients = peer_loss(peer)
    assert ours["loss"] == pytest.approx(loss, abs=1e-5)
    assert ours["margin"] == pytest.approx(peer._metrics["eval"]["rewards/margins"][0], abs=1e-5)
    assert abs(ours["margin"]) > 0.01
    torch.testing.assert_close(seen.gradients, gradients, rtol=0, atol=1e-5)


def test_a_lead_of_one_costs_the_known_amount():
    loss = preference_loss("sigmoid", torch.tensor([[12.0], [2.0]]), torch.ones(2, 1), 0.1, 0)
    assert loss.item() == pytest.approx(0.31326, abs=1e-5)


@pytest.mark.parametrize("pad", ["<|endoftext|>", "<s>"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_the_reward_loss_and_its_gradient_equal_trl(is_chat, pad):
    from trl import RewardConfig, RewardTrainer

    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config("llama", num_labels=1)).save_pretrained("model")
    words = tokenizer()
    words.pad_token = pad
    words.save_pretrained("model")
    rows = [row | {"margin": 0.1 * index} for index, row in enumerate(STRINGS)]
    for row in rows if is_chat else ():
        row.update({side: chat("", row[side])[1:] for side in ("chosen", "rejected")}, prompt=chat(row["prompt"]))
    ours, seen = train(RewardModel("model", center_rewards_coefficient=0.1), rows, steps=1)
    arguments = RewardConfig("trl", per_device_train_batch_size=6, center_rewards_coefficient=0.1, **PLAIN)
    model = AutoModelForSequenceClassification.from_pretrained("model")
    loss, gradients = peer_loss(RewardTrainer(model, arguments, train_dataset=Dataset.from_list(rows)))
    assert ours["loss"] == pytest.approx(loss, abs=1e-5)
    gradients["head.weight"] = gradients.pop("score.weight")
    torch.testing.assert_close(seen.gradients, gradients, rtol=0, atol=1e-5)


def rated(count=6):
    answers = ["yes", "yes it is", "no way", "no"]
    return [
        {"prompt": chat(f"say {i}"), "answers": answers[i % 3 :], "ratings": [3, 1, 1, 0][i % 3 :]}
        for i in range(count)
    ]


@pytest.mark.parametrize("algorithm", [DPO, RewardModel])
@pytest.mark.parametrize(("family", "accumulate", "budget"), [("llama", 3, 60), ("gpt2", 6, 1), ("bloom", 2, 150)])
def test_rated_answers_give_the_gradient_of_their_pairs_however_the_update_is_split(
    algorithm, family, accumulate, budget
):
    save_model(family)
    expanded = [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in rated()
        for chosen, high in zip(row["answers"], row["ratings"], strict=True)
        for rejected, low in zip(row["answers"], row["ratings"], strict=True)
        if high > low
    ]
    settings = {"lr": 1e-3, "lora": {"r": 2}} | ({"loss_type": ["sigmoid", "sft"]} if algorithm is DPO else {})
    whole, expected = train(algorithm("model", max_tokens_per_pass=9999, **settings), expanded)
    split, found = train(algorithm("model", max_tokens_per_pass=budget, **settings), rated(), accumulate=accumulate)
    assert split["loss"] == pytest.approx(whole["loss"], abs=1e-5)
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=0, atol=1e-5)


def test_the_reference_has_the_sft_adapter():
    warm = fit(*sft_line(save_model(), write_rows(chats())), "--model.lora={r: 2}") / "export"
    module = DPO(str(warm), lora={"r": 2}, lr=1e-2)
    ours, seen = train(module, pairs(6))
    words = AutoTokenizer.from_pretrained("model")
    policy, reference = (PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), warm) for _ in "pr")
    policy.load_state_dict(seen.weights, strict=False)

    def log_prob(model, row, side):
        prompt = words.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = torch.tensor(prompt + words.encode(row[side] + "<|im_end|>"))
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum").item()

    def lead(model):
        return np.mean([log_prob(model, row, "chosen") - log_prob(model, row, "rejected") for row in pairs(6)])

    assert ours["margin"] == pytest.approx(0.1 * (lead(policy) - lead(reference)), abs=1e-5)
    assert abs(lead(reference) - lead(AutoModelForCausalLM.from_pretrained("model"))) > 0.01
    kept = sum(weight.numel() for weight in module.lm.reference._others)
    assert kept == sum(weight.numel() for weight in seen.weights.values()) < 3000


def test_the_reference_runs_once_for_each_answer_in_all_epochs_and_after_a_resume(monkeypatch):
    save_model()
    targets = []
    score = Engine.score

    def counting(engine, inputs, **options):
        if not torch.is_grad_enabled():
            targets.append(len(inputs.sequences))
        return score(engine, inputs, **options)

    monkeypatch.setattr(Engine, "score", counting)
    data = TextData(write_rows(pairs(12)), batch_size=4, val_fraction=0, test_fraction=0)
    trainer = Trainer(max_epochs=3, accelerator="cpu", **QUIET)
    trainer.fit(DPO("model"), datamodule=data)
    assert sum(targets) == 2 * (12 - 4)  # in the first update, the policy is its own reference
    trainer.save_checkpoint("three.ckpt")
    Trainer(max_epochs=5, accelerator="cpu", **QUIET).fit(DPO("model"), datamodule=data, ckpt_path=Path("three.ckpt"))
    assert sum(targets) == 2 * (12 - 4)


@pytest.mark.parametrize("packs", [True, False])
def test_every_pair_is_in_exactly_one_pass_with_both_its_answers(packs):
    save_model()
    module = DPO("model")
    train(module, STRINGS, steps=1)
    module.lm.engine.packs = packs
    rng = random.Random(0)
    for _ in range(60):
        module.lm.settings.max_tokens_per_pass = rng.choice([1, 12, 30, 200])
        rows = []
        for number in range(rng.randint(1, 6)):
            prompt = rng.choices([1, 2], k=rng.randint(1, 9))
            answers = [Tokens.of(prompt, rng.choices([3, 4], k=rng.randint(1, 5))) for _ in range(rng.randint(2, 5))]
            ranked = [Pair([a], [b], 0, 0) for a in range(len(answers)) for b in range(a)]
            rows.append(Row(number, answers, ranked))

        def sides(number, sequences, pair):
            return number, sequences[pair.chosen[0]].ids.tolist(), sequences[pair.rejected[0]].ids.tolist()

        pieces = pair_pieces(rows, module.lm)
        found = [sides(n, piece.sequences, p) for piece in pieces for n, p in zip(piece.rows, piece.pairs, strict=True)]
        assert sorted(found) == sorted(sides(row.number, row.sequences, pair) for row in rows for pair in row.pairs)


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "robust", "sigmoid_norm"])
def test_no_loss_overflows(name):
    log_ratios = torch.tensor([[-1e6, 1e6], [1e6, -1e6]], requires_grad=True)
    loss = preference_loss(name, log_ratios, torch.ones(2, 2), 0.1, 0.1).sum()
    loss.backward()
    assert math.isfinite(loss.item())
    assert log_ratios.grad.isfinite().all()


def labelled(labels, as_prompt=str):
    """Each has its own prompt. All answers start alike, so that mismatched ones become likelier too."""
    rows = []
    for i, label in enumerate(labels):
        answer = " yes" * 4 + (" is" if label else " no") * (1 + i % 3)
        completion = answer if as_prompt is str else chat("", answer)[1:]
        rows.append({"prompt": as_prompt(f"say {i}:"), "completion": completion, "label": bool(label)})
    return rows


@pytest.mark.parametrize(
    ("labels", "settings", "peer_settings"),
    [
        ([1, 0, 1, 1, 0, 1], {"beta": 0.3, "desirable_weight": 2.0}, {}),
        ([1, 0, 1, 1, 1, 1], {}, {"desirable_weight": 0.6, "undesirable_weight": 3.0}),
        ([1, 0, 1, 0, 1, 0, 1], {}, {}),
    ],
    ids=["given weights", "balanced by default", "nearly even"],
)
def test_the_kto_loss_and_its_gradient_equal_trl(labels, settings, peer_settings, monkeypatch):
    from trl import KTOConfig, KTOTrainer

    save_model()
    rows = labelled(labels)
    module = KTO("model", lr=1e-3, **settings)
    ours, seen = train(module, rows)
    policy, reference = (AutoModelForCausalLM.from_pretrained("model") for _ in range(2))
    policy.load_state_dict(seen.weights)
    monkeypatch.setattr(Dataset, "shuffle", lambda dataset, seed: dataset)  # so that both mismatch the same rows
    in_order = Dataset.from_list([rows[row] for row in module.text_splits.file_rows("train")])
    arguments = KTOConfig("trl", per_device_train_batch_size=len(rows), **settings, **peer_settings, **PLAIN)
    peer = KTOTrainer(policy, reference, arguments, train_dataset=in_order)
    loss, gradients = peer_loss(peer)
    theirs = {name: values[0] for metrics in peer._metrics.values() for name, values in metrics.items()}
    assert ours["kl"] == pytest.approx(theirs["kl"], abs=1e-4)
    assert ours["kl"] > 0.1
    assert ours["loss"] == pytest.approx(loss, abs=1e-5)
    for side in ("chosen", "rejected"):
        assert ours[f"{side}_reward"] == pytest.approx(theirs[f"rewards/{side}"], abs=1e-5)
    torch.testing.assert_close(seen.gradients, gradients, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("family", "accumulate", "budget"), [("llama", 6, 1), ("bloom", 2, 150)])
def test_kto_has_the_same_kl_and_gradient_however_the_update_is_split(family, accumulate, budget):
    save_model(family)
    rows = [*labelled([1, 1, 0, 1], chat), *pairs(2)]
    settings = {"lr": 1e-3, "desirable_weight": 3.0}
    whole, expected = train(KTO("model", max_tokens_per_pass=9999, **settings), rows)
    split, found = train(KTO("model", max_tokens_per_pass=budget, **settings), rows, accumulate=accumulate)
    assert split["kl"] == pytest.approx(whole["kl"], abs=1e-4)
    assert whole["kl"] > 0.1
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=0, atol=1e-5)


def test_each_row_is_mismatched_with_the_nearest_before_it_that_has_another_prompt():
    rng = random.Random(0)
    for _ in range(200):
        prompts = np.array(rng.choices(range(rng.randint(1, 3)), k=9))
        numbers = sorted(rng.sample(range(9), rng.randint(0, 6)))
        expected = {}
        for place, row in enumerate(numbers):
            for other in numbers[place:] + numbers[:place]:
                expected |= {row: other} if prompts[other] != prompts[row] else {}
        assert partners(numbers, prompts) == expected


@pytest.mark.parametrize("count", [1, 2])
def test_an_update_with_only_one_prompt_has_a_kl_of_0_and_still_learns(count):
    save_model()
    module = KTO("model", lr=1e-3, desirable_weight=1)
    ours, _ = train(module, thumbs(count))
    assert (ours["kl"], ours["loss"] < 0.5) == (0, True)
    assert any("no other to mismatch" in warning for warning in module.warnings) == (count == 1)


def test_a_mismatched_answer_is_cut_to_what_the_model_takes():
    save_model("gpt2", n_positions=40)
    rows = [
        {"prompt": "say" + " yes" * 30, "completion": " no", "label": False},
        {"prompt": "say", "completion": " yes" * 30, "label": True},
    ]
    module = KTO("model", lr=1e-3)
    ours, _ = train(module, rows)
    assert module.text_splits.size("train") == 2
    assert ours["kl"] > 0
