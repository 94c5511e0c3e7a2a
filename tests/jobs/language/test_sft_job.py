import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from litpolicy.lightning_modules import SFT
from support.models import chat, chats, config, save_model, sft_line, tokenizer, write_rows
from support.running import cli, events, fit, report, scalars

BRIEF = "--trainer.max_steps=2", "--model.val_answers=0", "--model.test_answers=0"
IDS = torch.arange(5, 40)[None]


def trained_logits(run):
    return SFT.load_from_checkpoint(run / "checkpoints/best.ckpt").model(IDS).logits


def exported_logits(run):
    loader = AutoPeftModelForCausalLM if (run / "export/adapter_config.json").exists() else AutoModelForCausalLM
    return loader.from_pretrained(run / "export")(IDS).logits


def test_it_learns_a_rule_stops_and_predicts(capsys):
    answers = {"a": "=yes", "b": "no"}
    rows = [{"messages": chat(f"{i} {key}", answer)} for i in range(60) for key, answer in answers.items()]
    run = fit(*sft_line(save_model(), write_rows(rows)), "--trainer.max_steps=120", "--trainer.val_check_interval=60")
    assert re.search(
        r"120 rows read, 120 used, 0 dropped.*assistant\n  \| >>>(=yes|no)<\|im_end\|><<<",
        capsys.readouterr().out,
        re.DOTALL,
    )
    assert report(run)["results"]["test"]["token_accuracy"] == 1
    assert {"train/loss", "train/grad_norm", "val/perplexity", "test/token_accuracy"} <= set(
        events(run).Tags()["scalars"]
    )
    assert b"=yes" in events(run).Tensors("val/answers/text_summary")[-1].tensor_proto.string_val[0]

    write_rows(
        [{"prompt": chat("77 b")}, {"messages": chat("78 a", "ignored")}, {"prompt": "1 " * 2000}, {"prompt": ""}],
        "new.jsonl",
    )
    cli("predict", "--config", run / "config.yaml", "--data.path=new.jsonl", "--output=out.csv")
    written = pd.read_csv("out.csv", keep_default_na=False)
    assert written["answer"].tolist() == ["no", "'=yes", "", ""]
    assert written["stopped"].tolist() == [True, True, False, False]
    assert written["note"].tolist() == ["", "", "prompt too long for the model", "no usable prompt"]
    cli("predict", "--config", run / "config.yaml", "--data.path=new.jsonl", "--model.stop_strings=['=']")
    assert pd.read_json(run / "predictions.jsonl", lines=True)["answer"][1] == "="


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--model.lora.r=4"],
        ["--model.lora.r=4", "--export.merge_lora=true"],
        ["--model.lora={r: 4, target_modules: [lm_head, v_proj]}", "--export.merge_lora=true"],
        ["--model.lora={r: 4, target_modules: [embed_tokens]}"],
        ["--model.lora={r: 4, modules_to_save: [lm_head]}", "--export.merge_lora=true"],
    ],
    ids=" ".join,
)
def test_the_export_of_a_tied_model_gives_the_same_logits_and_its_card_runs(flags, monkeypatch, capsys):
    run = fit(*sft_line(save_model("qwen2"), write_rows(chats())), *BRIEF, *flags).resolve()
    expected = trained_logits(run)
    assert not torch.allclose(expected, AutoModelForCausalLM.from_pretrained("model")(IDS).logits, atol=1e-2)
    monkeypatch.chdir(run)
    torch.testing.assert_close(exported_logits(run), expected, rtol=0, atol=2e-5)
    card = (run / "export/README.md").read_text()
    assert "<|im_start|>user\n{prompt}<|im_end|>" in card
    Path("card.py").write_text(f"messages = {chat('hi')}\n" + re.search(r"```python\n(.*?)```", card, re.DOTALL)[1])
    assert runpy.run_path("card.py")["model"].generation_config.eos_token_id == [0, 2]


def test_an_adapter_continues_in_the_next_run(refused):
    first = fit(*sft_line(save_model(), write_rows(chats())), *BRIEF, "--model.lora.r=4", name="first")
    line = *sft_line(first / "export"), *BRIEF
    for name, flags in {"adapter": ["--model.lora.r=4"], "merged": []}.items():
        unchanged = fit(*line, *flags, "--model.lr=0", name=name)
        torch.testing.assert_close(exported_logits(unchanged), exported_logits(first), rtol=0, atol=2e-5)
        assert (unchanged / "export/adapter_config.json").exists() == (name == "adapter")
    further = fit(*line, "--model.lora={}", name="further")
    assert report(further)["results"]["val"]["loss"] < report(first)["results"]["val"]["loss"]
    assert "has r=4" in refused("fit", *line, "--model.lora.r=8")


def test_a_run_is_scored_again_and_an_untrained_model_too(capsys):
    line = sft_line(save_model("mamba"), write_rows(chats()))
    run = fit(*line)
    assert any("padded rows" in warning for warning in report(run)["warnings"])
    loss = f"{report(run)['results']['test']['loss']:.4g}"
    for arguments, same in ((["--config", run / "config.yaml"], True), (line, False)):
        capsys.readouterr()
        cli("test", *arguments)
        assert (re.search(r"loss +(\S+)", capsys.readouterr().out)[1] == loss) == same


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("seed_tasks_alpaca.json", 175),
        ("identity.json", 91),
        ("dummy_conversation.json", 500),
        ("seed_tasks.jsonl", 175),
    ],
)
def test_the_real_chat_files_train_without_a_mapping(real_data, name, rows):
    line = sft_line(save_model(max_position_embeddings=4096), real_data / "chat_sft" / name)
    run = fit(*line, *BRIEF, "--trainer.max_steps=4", "--data.max_val_rows=4", "--data.max_test_rows=2")
    assert report(run)["dataset"]["kept"] >= rows - 1
    losses = scalars(run, "val/loss")
    assert losses[4] < losses[2]


def test_the_export_is_uploaded(hub):
    run = fit(*sft_line(save_model(), write_rows(chats())), "--export.repo_id=tester/chat")
    exported = {file.name: file.read_bytes() for file in (run / "export").iterdir()}
    uploaded = hub.files["tester/chat"]
    assert uploaded.keys() == exported.keys() - {"trained_prompts.npz"}
    assert {name for name in uploaded if uploaded[name] != exported[name]} == {"README.md", "train_report.json"}


def test_the_qwen_recipe_runs_on_a_qwen_shaped_model():
    flags = (
        "--trainer.max_steps=2",
        "--model.max_new_tokens=4",
        "--data.generated_episodes=12",
        "--data.max_length=700",
    )
    run = fit("--config=sft_qwen.yaml", f"--model.model_name_or_path={save_model('qwen2')}", *flags)
    facts = report(run)
    assert facts["dataset"]["generated"]
    assert facts["results"]["test"]["parse_rate"] == facts["results"]["test"]["stop_rate"] == 0
    assert 0 < facts["results"]["test"]["majority_accuracy"] < 1


def test_a_real_small_model_takes_the_fast_path_and_learns():
    rows = [{"instruction": f"What follows {i}?", "output": f"ANSWER {i + 1}"} for i in range(40)]
    flags = ("--model.lora.r=8", "--model.lr=2e-3", "--trainer.max_steps=5", "--trainer.val_check_interval=5")
    flags += ("--data.batch_size=4", "--data.max_val_rows=1", "--data.max_test_rows=2", "--model.val_answers=0")
    flags += ("--model.evaluate_before=false", "--model.test_answers=1", "--trainer.log_every_n_steps=1")
    run = fit(*sft_line("HuggingFaceTB/SmolLM2-135M-Instruct", write_rows(rows)), *flags)
    assert report(run)["warnings"] == []
    assert report(run)["results"]["test"]["loss"] < scalars(run, "train/loss")[1] / 3


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--model.model_name_or_path=./absent", "the folder ./absent does not exist"),
        ("--model.model_name_or_path=tester/absent", "tester/absent cannot be found"),
        ("--model.model_name_or_path=bare", "no chat template"),
        (
            "--model.model_name_or_path=huge",
            "model.lora, set model.optimizer to adafactor, lower model.max_tokens_per_pass",
        ),
        ("--model.lora.rank=4", "model.lora has no key rank"),
        ("--model.lora.target_modules=[nothing]", "model.lora"),
        ("--model.warmup_step=1", "Did you mean model.warmup_steps?"),
        ("--model.router_loss_coef=0.1", "mixtures of experts"),
        ("--model.chat_template=absent.jinja", "absent.jinja does not exist"),
        ("--data.max_length=5", "No row is left"),
        ("--data.max_length=5000", "over the model's limit of 1024"),
        ("--data.columns.prompt=question", "lacks question, which data.columns.prompt names"),
        ("--data.path=null", "Set data.path"),
        (
            "--data=MarketData",
            "SFT cannot learn from MarketData. Use --data PairData or SQLAgentData or SQLData or ShapeData "
            "or SymbolicData or TextData or TraderData",
        ),
    ],
)
def test_mistakes(refused, hub, flag, expected):
    save_model(folder="bare", template=None)
    config("llama", hidden_size=65536, intermediate_size=262144, num_hidden_layers=8).save_pretrained("huge")
    tokenizer().save_pretrained("huge")  # and no weights: the refusal comes before they are looked for
    assert expected in refused("fit", *sft_line(save_model(), write_rows(chats())), flag)
    assert not list(Path().glob("runs/*/*"))
