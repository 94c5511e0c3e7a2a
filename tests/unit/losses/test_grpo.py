import itertools
import math

import pytest
import torch
from lightning.pytorch import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import GRPO
from litpolicy.lightning_modules.grpo import group_advantages, k3, overlong_penalties, token_weights
from litpolicy.lightning_modules.language.losses import cispo_loss, clipped_loss
from litpolicy.lm.model import LanguageModel
from litpolicy.rollouts import LocalSampler
from support import rewards
from support.callbacks import Steps
from support.models import VOCABULARY, prompts, save_model, write_rows
from support.rollouts.escapes import Fragile, silent, train
from support.running import QUIET

SHORT = {"max_new_tokens": 8, "stop_token_ids": list(range(0, VOCABULARY, 6)), "temperature": 0.8}


def one_update(accumulate=1, **settings):
    module, seen = GRPO("model", rewards=rewards.patchy, num_generations=4, **SHORT | settings), Steps()
    data = TextData(write_rows(prompts(6)), batch_size=6 // accumulate, val_fraction=0, test_fraction=0)
    options = {"max_steps": 1, "accumulate_grad_batches": accumulate, "accelerator": "cpu", **QUIET}
    Trainer(callbacks=[seen], **options).fit(module, datamodule=data)
    return module, seen.steps


def test_the_worked_values():
    found = group_advantages(torch.tensor([[1, 0, 0, 0], [1, math.nan, 0, 0]]))
    expected = [[1.49970, -0.49990, -0.49990, -0.49990], [1.15450, 0, -0.57725, -0.57725]]
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=1e-5)
    lengths, sequence = torch.tensor([1, 3]), torch.tensor([0, 1, 1, 1])
    losses, _ = clipped_loss(torch.zeros(4), torch.tensor([1.0, -1.0])[sequence], 0.2, 0.2)
    for aggregation, loss in {"grpo": 0, "dapo": 0.5, "dr_grpo": 0.25}.items():
        assert (losses * token_weights(lengths, aggregation, 4)[sequence]).sum() == pytest.approx(loss, abs=1e-6)
    assert k3(torch.zeros(()), torch.tensor(math.log(2))) == pytest.approx(0.30685, abs=1e-5)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tied_or_missing_rewards_have_an_advantage_of_exactly_zero(scale, dtype):
    tied = [[value] * 7 for value in (0.1, 0.35, 1e9 / 7)] + [[math.nan] * 7, [0.3] + [math.nan] * 6]
    assert (group_advantages(torch.tensor(tied, dtype=dtype), scale) == 0).all()


def test_far_apart_policies_give_a_finite_loss_and_gradient():
    log_probs = torch.tensor([-1e4, 0.0, -200.0], requires_grad=True)
    others = torch.tensor([0.0, -1e4, 0.0])
    loss = (k3(log_probs, others) + clipped_loss(log_probs - others, -torch.ones(3), 0.2, 0.2)[0]).sum()
    loss += cispo_loss(log_probs, log_probs - others, -torch.ones(3), math.inf)[0].sum()
    loss.backward()
    assert loss.isfinite()
    assert log_probs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "grpo", "scale_rewards": "batch", "kl_coef": 0.3}, {"beta": 0.3}),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.05, "epsilon_high": 0.1}, {}),
        (
            {"loss_type": "grpo", "ratio_level": "sequence", "kl_coef": 0.1, "epsilon": 0.05},
            {"importance_sampling_level": "sequence", "beta": 0.1},
        ),
        ({"loss_type": "cispo", "epsilon_high": 1.05, "mask_truncated": True}, {"mask_truncated_completions": True}),
        (
            {"loss_type": "grpo", "mask_truncated": True, "kl_coef": 0.3},
            {"mask_truncated_completions": True, "beta": 0.3},
        ),
        ({"overlong_buffer": 5}, {}),
    ],
)
def test_advantages_losses_and_gradients_equal_trl_on_the_same_rollout(monkeypatch, ours, theirs):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.rewards import get_soft_overlong_punishment

    save_model()
    losses, backward = [], torch.Tensor.backward
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", lambda loss: (losses.append(loss.item()), backward(loss)))
        module, steps = one_update(lr=3e-3, num_iterations=2, **ours)
    assert 0 < module.record.results["train"]["clipped"] < 0.5
    prompt_ids, completion_ids, totals = zip(*steps[0]["samples"], strict=True)
    rollout = module.latest_rollout
    assert rollout.failed.any()
    assert 0 < rollout.stopped.sum() < 24

    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    rows = {
        tuple(tokenizer.apply_chat_template(r["prompt"], add_generation_prompt=True)["input_ids"]): r
        for r in prompts(6)
    }
    shared = {key: value for key, value in ours.items() if key in GRPOConfig.__dataclass_fields__}
    sizes = {"per_device_train_batch_size": 24, "num_generations": 4, "max_completion_length": 8, "num_iterations": 2}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "temperature": 0.8}
    settings = GRPOConfig("trl", **sizes, **plain, **{"loss_type": "dapo", **shared, **theirs})

    # TRL leaves an answer without a reward out, and we rank it last, so it gets the total that we gave it.
    def same(completion_ids, **columns):
        own = rewards.patchy(completion_ids, **columns)
        return [total if value is None else value for value, total in zip(own, totals, strict=True)]

    # For the same reason it gets its group's worst punishment.
    def overlong(completion_ids, **columns):
        own = torch.tensor(get_soft_overlong_punishment(8, ours.get("overlong_buffer", 0))(completion_ids)).view(6, 4)
        return torch.where(rollout.failed.view(6, 4), own.amin(1, keepdim=True), own).flatten().tolist()

    peer = GRPOTrainer(model, [same, overlong], settings, Dataset.from_list(prompts(6)), processing_class=tokenizer)
    peer.eos_token_ids = SHORT["stop_token_ids"]
    peer._generate_single_turn = lambda *_: (list(completion_ids), None, None)
    peer.current_gradient_accumulation_steps = 1
    peer.model.train()
    batch = peer._generate_and_score_completions([dict(rows[tuple(ids)]) for ids in prompt_ids])
    found = group_advantages(module.shaped_rewards(rollout), ours.get("scale_rewards", "group"))
    torch.testing.assert_close(found.flatten().float(), batch["advantages"], rtol=0, atol=1e-4)

    for step, loss in zip(steps, losses, strict=True):
        model.load_state_dict(step["weights"])
        model.zero_grad()
        expected = peer._compute_loss(model, batch)
        expected.backward()
        assert loss == pytest.approx(expected.item(), abs=2e-5)
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        torch.testing.assert_close(step["gradients"], gradients, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kl_coef": 0.2, "num_minibatches": 5, "loss_type": "grpo"},
        {"loss_type": "cispo", "mask_truncated": True, "overlong_buffer": 5, "num_minibatches": 2},
    ],
)
def test_the_gradient_is_the_same_however_the_update_is_split(settings):
    save_model("gpt2")  # which has dropout of its own
    settings = {"lora": {"r": 2, "dropout": 0.5, "init_lora_weights": False}, "lr": 0, **settings}
    (module, whole), (_, split) = one_update(**settings), one_update(3, max_tokens_per_pass=9, **settings)
    assert len(whole) == settings.get("num_minibatches", 1)
    for first, second in zip(whole, split, strict=True):
        assert first["samples"] == second["samples"]
        torch.testing.assert_close(first["gradients"], second["gradients"], rtol=0, atol=1e-5)
    train = module.record.results["train"]
    assert train["grad_norm"] > 0.01
    assert (train["clipped"], train.get("kl", 0)) == (0, 0)
    assert train["sampler_gap"] < 1e-5


def test_tied_groups_get_no_pass(monkeypatch):
    save_model()
    passed, passes = [], LanguageModel.passes
    monkeypatch.setattr(
        LanguageModel, "passes", lambda self, rows, families: passed.extend(rows) or passes(self, rows, families)
    )
    module, _ = one_update()
    assert len(passed) == (group_advantages(module.latest_rollout.rewards.view(6, 4)) != 0).sum() <= 16


def test_a_sampler_that_disagrees_is_logged_warned_of_and_corrected_up_to_the_cap(monkeypatch):
    save_model()
    (_, (exact,)), results = one_update(), LocalSampler.results

    def off_by_one(self):
        answers = results(self)
        for answer in answers.values():
            answer.log_probs[:] = [p - 1 for p in answer.log_probs]
        return answers

    monkeypatch.setattr(LocalSampler, "results", off_by_one)
    for cap, factor in ((None, 1), (2.0, 2), (5.0, math.e)):
        module, (step,) = one_update(importance_cap=cap)
        assert module.record.results["train"]["sampler_gap"] == pytest.approx(1, abs=1e-4)
        assert any("sampler_gap" in warning for warning in module.warnings)
        expected = {name: gradient * factor for name, gradient in exact["gradients"].items()}
        torch.testing.assert_close(step["gradients"], expected, rtol=0, atol=1e-5)


def test_the_top_share_is_measured_against_its_quantile():
    rewards = torch.tensor([[0, 5, 1, 2, 9, 3, 4, 1, 0, 2, torch.nan], [1.0] * 11], dtype=torch.float64)
    advantages = group_advantages(rewards, "none", top_share=0.2)
    assert advantages.tolist() == [[0, 1, 0, 0, 5, 0, 0, 0, 0, 0, 0], [0] * 11]


def test_the_cap_of_cispo_is_trls_and_a_capped_token_keeps_a_gradient():
    from trl import GRPOConfig

    cap = GRPO("model", loss_type="cispo").epsilon_high
    assert cap == GRPOConfig("trl", loss_type="cispo", use_cpu=True, bf16=False).epsilon_high
    log_probs = torch.full((3,), -1.0, requires_grad=True)
    old = -1 - torch.tensor([0.1, 2.0, 50.0]).log()
    losses, capped = cispo_loss(log_probs, log_probs - old, torch.tensor([-1.0, 1.0, 1.0]), cap)
    losses.sum().backward()
    torch.testing.assert_close(log_probs.grad, torch.tensor([0.1, -2.0, -5.0]))
    assert capped.tolist() == [False, False, True]


@pytest.mark.parametrize("buffer", [1, 7, 20])
def test_the_overlong_penalty_equals_trls_at_every_length(buffer):
    from trl.rewards import get_soft_overlong_punishment

    lengths = torch.arange(21).view(3, 7)
    expected = get_soft_overlong_punishment(20, buffer)([[0] * length for length in range(21)])
    assert (-overlong_penalties(lengths, lengths < 0, 20, buffer)).flatten().tolist() == expected


def test_a_short_failure_still_ranks_below_long_answers():
    stops = {"stop_token_ids": SHORT["stop_token_ids"], "max_new_tokens": 8, "reward_weights": [0.01]}
    module, (rollout,) = train(GRPO, rewards=silent, overlong_buffer=8, batch_size=4, **stops)
    by_group = module.shaped_rewards(rollout), rollout.failed.view(4, 8), rollout.lengths.view(4, 8)
    groups = [group for group in zip(*by_group, strict=True) if group[1].any()]
    assert any(lengths[failed].min() < lengths[~failed].max() for _, failed, lengths in groups)
    assert all(totals[failed].max() < totals[~failed].min() for totals, failed, _ in groups)


@pytest.fixture
def trained(monkeypatch):
    """The numbers of the samples that get a pass."""
    numbers, pieces = [], GRPO.pieces
    monkeypatch.setattr(GRPO, "pieces", lambda *given: numbers.extend(given[-1].tolist()) or pieces(*given))
    return numbers


def test_an_episode_pays_for_its_longest_turn_and_is_not_trained_if_any_turn_was_cut(trained):
    stops = {"stop_token_ids": list(range(0, VOCABULARY, 3)), "max_new_tokens": 4}
    recipes = {"overlong_buffer": 2, "mask_truncated": True, "kl_coef": 0.1}
    module, (rollout,) = train(GRPO, environment=Fragile, batch_size=4, **stops, **recipes)
    paid = (rollout.rewards - module.shaped_rewards(rollout).flatten()).tolist()
    whole, finished = [], []
    for index, sample in enumerate(rollout.samples):
        sampled = [token for tokens in sample.sequences for token in tokens.ids[tokens.is_target].tolist()]
        lengths = sample.answer.episode.turn_lengths
        if all(sampled[end - 1] % 3 == 0 for end in itertools.accumulate(lengths)):
            whole.append(index)
        if not sample.reward.has_failed:
            finished.append(paid[index])
            assert paid[index] == pytest.approx({1: 0, 2: 0, 3: 0.5, 4: 1}[max(lengths)])
    assert len(set(finished)) > 1
    assert 0 < len(whole) < len(paid)
    assert trained == whole


def test_the_top_share_is_chosen_after_the_penalty(trained):
    settings = {"stop_token_ids": SHORT["stop_token_ids"], "max_new_tokens": 8, "top_share": 0.5, "batch_size": 4}
    _, (rollout,) = train(GRPO, rewards=rewards.constant, overlong_buffer=8, **settings)
    brevity = -rollout.lengths.view(4, 8)
    is_short = brevity > brevity.median(1, keepdim=True).values
    assert trained == is_short.flatten().nonzero().flatten().tolist() != []


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_an_update_whose_answers_are_all_cut_off_has_no_gradient_and_says_so(loss_type):
    save_model()
    never = {"stop_token_ids": [], "stop_strings": ["not in any answer"]}
    module, (step,) = one_update(mask_truncated=True, kl_coef=0.1, loss_type=loss_type, **never)
    assert not any(gradient.any() for gradient in step["gradients"].values())
    assert any("every answer was cut off" in warning for warning in module.warnings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overlong_buffer": -1}, "overlong_buffer must be from 0"),
        ({"overlong_buffer": 9}, "max_new_tokens, which is 8"),
        ({"loss_type": "cispo", "epsilon": 0.1}, "epsilon has no effect"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "must be at least 1"),
        ({"mask_truncated": True, "stop_token_ids": []}, "answers that can stop"),
        ({"overlong_buffer": 2, "stop_token_ids": []}, "answers that can stop"),
    ],
)
def test_settings_that_make_no_sense_or_have_no_effect_are_refused(settings, message):
    save_model()
    with pytest.raises(UsageError, match=message):
        one_update(**settings)
