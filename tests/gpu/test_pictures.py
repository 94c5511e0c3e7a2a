"""Pictures with FlexAttention, captured decoding and bf16."""

from pathlib import Path

import pytest
import torch
from simulated_cuda.state import STATE

from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.packing import Tokens, padded_passes
from litpolicy.lm.pictures.picture import Picture
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.self_check import check_passes
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Warnings
from support.callbacks import terminate_after
from support.jobs import finish, start
from support.lm.gpus import BF16, GPU
from support.lm.pictures import noise, picture_rows, save_picture_model
from support.models import chat, grpo_line, write_rows
from support.running import UNSCORED, report, run_folder, weights


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_sampling_and_scoring_give_the_log_probs_of_the_models_own_forward(family):
    lm = LanguageModel(ModelSettings(save_picture_model(family, head_size=16)), Warnings())
    lm.pictures.is_expected = True
    lm.load(torch.float32, seed=0)
    lm.network.cuda()
    check_passes(lm.engine)
    pictures = Picture.read(noise(0)), Picture.read(noise(1, (16, 40)))
    prompts = [lm.tokeniser.prompt(Example(chat(f"{picture.mark}what?"))) for picture in pictures]
    with lm.writing(Stops(3, [], []), Sampling()) as write:
        answers = write([Request(prompt, 1) for prompt in prompts])
    sequences = [Tokens.of(prompt, answer.ids) for prompt, answer in zip(prompts, answers, strict=True)]
    with torch.no_grad():
        for inputs in (*lm.passes(sequences), *padded_passes(dict(enumerate(sequences)), 1000)):
            sampled = [value for index in inputs.sequences for value in answers[index].log_probs]
            assert lm.score(inputs).log_probs.tolist() == pytest.approx(sampled, abs=2e-3)
    assert (lm.engine.packs_pictures, lm.engine.flex, lm.engine.replays, lm.engine.disabled) == (True, True, True, {})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_a_job_on_two_gpus_stops_and_resumes_with_every_fast_path_open():
    line = "fit", *grpo_line(save_picture_model(head_size=16), write_rows(picture_rows(12))), *GPU, BF16, *UNSCORED
    line += ("--data.batch_size=1", "--trainer.max_steps=2", "--model.max_new_tokens=3", "--ckpt_path=last")
    line += ("--model.evaluate_before=false", "--model.train_vision=true")
    for flags, status in (
        (["--name=whole"], 0),
        ([*terminate_after(1), "--name=stopped"], 143),
        (["--name=stopped"], 0),
    ):
        assert finish(start(*line, *flags, processes=2), 400) == [status] * 2, Path("process0.log").read_text()
    assert not [
        warning for warning in report(run_folder("whole"))["warnings"] if "slower" in warning or "not used" in warning
    ]
    tolerance = 0 if STATE.installed else 5e-3
    torch.testing.assert_close(weights(run_folder("stopped")), weights(run_folder("whole")), rtol=0, atol=tolerance)
