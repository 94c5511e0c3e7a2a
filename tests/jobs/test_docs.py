"""The manual: its commands and its Python run, its links lead somewhere, and its tables of keys are current."""

import ast
import inspect
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import mean
from string import Template
from types import SimpleNamespace

import pytest
import yaml
from lightning.pytorch import Trainer

from litpolicy import datamodules
from support.manual import small, write_named_files
from support.models import save_model, write_rows
from support.running import ROOT, cli, scalars

keys = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/keys.py")))

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# These are the checks themselves, are run by other tests, are benchmarks, or only set up the environment.
NOT_RUN_HERE = (
    ".ci/run",
    "make docs",
    "make gpu-check",
    "make lint",
    "make quick",
    "make setup",
    "make test",
    "python benchmarks/",
    "python docs/keys.py",
    "python tests/simulated_cuda/",
    "source .venv/bin/activate",
    "torchrun ",
)
# Public classes that no config names: base classes, values, and callbacks that the command line adds by itself.
NOT_CONFIGURED = {
    "FullyShardedStrategy",
    "OfflineAlgorithm",
    "Policy",
    "Predictions",
    "Report",
    "Reward",
    "RolloutAlgorithm",
}


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.startswith(("#", *NOT_RUN_HERE))]


def pages_with_commands():
    """The page on rewards is left out, because it has tests of its own."""
    return [page for page in PAGES if commands(page) and page.stem != "rewards"]


def run_line(line, variables):
    words = shlex.split(Template(line).safe_substitute(variables), comments=True)
    if "=" in words[0]:
        variables.update([words[0].split("=", 1)])
    elif words[0] == "make":
        recipe = ["make", "-s", "--dry-run", "--assume-old=.venv/product", "-C", ROOT, "ARGS=", *words[1:]]
        run_line("python" + subprocess.check_output(recipe, text=True).partition('/bin"/python')[2], variables)
    elif words[0] == "tensorboard":
        found = subprocess.check_output([sys.executable, "-m", "tensorboard.main", *words[1:], "--inspect"], text=True)
        assert "val/reward" in found
    elif words[:2] != ["python", "cli.py"]:
        subprocess.run(words, check=True)
    elif "--trainer.devices" in words:
        subprocess.run([sys.executable, ROOT / "cli.py", *small(words[2:])], check=True, timeout=300)
    else:
        cli(*small(words[2:]))


@pytest.mark.parametrize("page", pages_with_commands(), ids=lambda page: page.stem)
@pytest.mark.usefixtures("brief_estimates")
def test_what_a_page_shows_runs(page, monkeypatch, hub):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRACKIO_DIR", str(Path("trackio").resolve()))
    write_named_files()
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text)  # its first line is a comment with its name
    for text in blocks(page, "python"):
        if re.match(r"# \w+\.py\n", text):
            Path(text.split()[1]).write_text(text)
    variables = {"HF_USER": "tester"}
    try:
        for line in commands(page):
            reports_before = len(list(Path("runs").glob("*/*/report.html")))
            run_line(line, variables)
            if line.startswith("python cli.py fit") and "fast_dev_run" not in line:
                assert len(list(Path("runs").glob("*/*/report.html"))) == reports_before + 1, line
        for source in blocks(page, "python"):
            Path("shown.py").write_text(source)
            runpy.run_path("shown.py")
    finally:
        for example in EXAMPLES:
            sys.modules.pop(example.stem, None)


def test_the_sample_log_reads():
    Path("log.csv").write_text(*blocks(ROOT / "docs/logs.md", "csv"))
    facts = datamodules.TransitionData("log.csv", val_fraction=0, test_fraction=0).describe()
    assert (facts["steps"], facts["state_size"], facts["actions"]) == (2, 2, ["left", "right"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_tables_of_keys_are_current(page):
    assert text_of(page) == keys.with_current_tables(text_of(page)), "Run `make docs`."


def test_every_class_that_a_config_can_name_has_a_table():
    tables = {block["name"] for page in PAGES for block in keys.BLOCK.finditer(text_of(page))}
    assert tables == {keys.TOP_LEVEL, *keys.public_classes()} - NOT_CONFIGURED


def tabulated_defaults(name):
    rows = re.findall(r"^\| `(?:\w+\.)?(\w+)` \| `?(.*?)`? \|", keys.table(name), re.MULTILINE)
    return dict(rows)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("SFT", "TextData"),
        ("SFT", "TraderData"),
        ("GRPO", "SQLData"),
        ("GRPO", "SQLAgentData"),
        ("PPO", "SymbolicData"),
        ("DPO", "PairData"),
        ("RewardModel", "TextData"),
        ("IQL", "MarketData"),
        ("IQL", "TransitionData"),
    ],
)
def test_the_tables_have_the_keys_and_defaults_of_the_command_line(model, data, capsys):
    required = [] if model == "IQL" else ["--model.model_name_or_path=required"]
    with pytest.raises(SystemExit):
        cli("fit", "--model", model, *required, "--data", data, "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    del config["trainer"]
    sections = {
        model: config.pop("model")["init_args"],
        data: config.pop("data")["init_args"],
        "EarlyStopping": config.pop("early_stopping"),
        "Checkpoints": config.pop("checkpoints"),
        "Export": config.pop("export"),
        keys.TOP_LEVEL: config,
    }
    for name, defaults in sections.items():
        shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in defaults.items()}
        assert tabulated_defaults(name) == shown, name


def test_every_key_that_a_page_mentions_exists():
    text = "".join(map(text_of, PAGES))
    known = set(re.findall(r"^\| `(\w+\.\w+)` \|", "".join(b[0] for b in keys.BLOCK.finditer(text)), re.MULTILINE))
    known |= {f"trainer.{name}" for name in (*inspect.signature(Trainer).parameters, *dir(Trainer))}
    for example in EXAMPLES:
        arguments = [node.arg for node in ast.walk(ast.parse(text_of(example))) if isinstance(node, ast.arg)]
        known |= {f"{section}.{name}" for section in ("model", "data") for name in arguments}
    mentioned = re.findall(r"(?:`|--)((?:model|data|trainer|early_stopping|checkpoints|export)\.\w+)", text)
    flags_and_files = (".help", ".py", ".safetensors")
    assert {key for key in mentioned if not key.endswith(flags_and_files)} - known == set()


def anchors(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            assert anchor in anchors(file), f"{target}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", text_of(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


# Appended to the manual's reward, to record what each call was given and what it returned.
RECORDER = """
import json

shown = correct


def correct(prompts, completions, answer):
    rewards = shown(completions, answer)
    questions = [prompt[-1]["content"] for prompt in prompts]
    with open("calls.jsonl", "a") as file:
        print(json.dumps({"questions": questions, "golds": answer, "rewards": rewards}), file=file)
    return rewards
"""


def read_rows(file):
    with open(file, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def train_on_the_shown_reward(updates):
    """Run the command of the page on rewards, and return the reward's calls, of which there is one for each update."""
    (source,) = blocks(ROOT / "docs/rewards.md", "python")
    (command,) = commands(ROOT / "docs/rewards.md")
    Path("numeric.py").write_text(source + RECORDER)
    tiny = (f"--model.model_name_or_path={save_model()}", "--model.max_new_tokens=30", "--data.max_rows=200")
    steps = (f"--trainer.max_steps={updates}", "--trainer.log_every_n_steps=1")
    no_evaluation = ("--data.val_fraction=0", "--data.test_fraction=0")
    cli(*shlex.split(command)[2:], *tiny, *steps, *no_evaluation)
    calls = read_rows("calls.jsonl")
    assert len(calls) == updates
    return calls


def test_the_shown_reward_compares_last_numbers():
    Path("numeric.py").write_text(*blocks(ROOT / "docs/rewards.md", "python"))
    answers = [[{"content": text}] for text in ("2 + 2 is 1,200.", "-3.0", "none", "1200 or 7")]
    golds = ["so 600*2\n#### 1200", "#### -3", "#### 5", "#### 1,200"]
    assert runpy.run_path("numeric.py")["correct"](answers, golds) == [1, 1, 0, 0]


def test_a_run_logs_what_the_shown_reward_returns():
    write_rows([{"question": f"{i} % 9?", "answer": f"#### {i % 9}"} for i in range(200)], "train.jsonl")
    returned = [mean(call["rewards"]) for call in train_on_the_shown_reward(updates=8)]
    assert any(returned)  # a random model hits a single digit now and then
    logged = scalars(Path("runs/grpo/version_0"), "train/reward/correct")
    assert list(logged.values()) == pytest.approx(returned)


def test_the_shown_reward_gets_the_gold_answer_of_each_gsm8k_question(real_data):
    Path("train.jsonl").symlink_to(real_data / "gsm8k/train.jsonl")
    golds = {row["question"].strip(): row["answer"] for row in read_rows("train.jsonl")}
    for call in train_on_the_shown_reward(updates=2):
        assert len(set(call["questions"])) > 1
        assert call["golds"] == [golds[question.strip()] for question in call["questions"]]
