"""The manual: its commands and its Python run, its links lead somewhere, and its reference of keys is current."""

import ast
import inspect
import json
import re
import runpy
import shlex
from pathlib import Path
from statistics import mean

import pytest
import yaml
from lightning.pytorch import Trainer

from litpolicy import callbacks, datamodules, lightning_modules
from litpolicy.tasks import rewards
from support.manual import PAGES, blocks, commands, pages_with_commands, run_page, text_of
from support.models import save_model, write_rows
from support.running import ROOT, cli, scalars

KEYS = ROOT / "docs/keys.md"
REWARDS = ROOT / "docs/language/rewards.md"  # its command has tests of its own below
JUDGES = ROOT / "docs/language/judges.md"  # its command needs a server, which rollouts/test_judge_jobs.py starts
RUN_WHOLE = [page for page in pages_with_commands(two_processes=False) if page not in (REWARDS, JUDGES)]
# Public classes that no config names: base classes, values, and callbacks that the command line adds by itself.
NOT_CONFIGURED = {"FullyShardedStrategy", "OfflineAlgorithm", "Policy", "Predictions", "Report", "RolloutAlgorithm"}
SECTIONS = {"EarlyStopping": "early_stopping", "Checkpoints": "checkpoints", "Export": "export"}


@pytest.mark.parametrize("page", RUN_WHOLE, ids=lambda page: page.stem)
@pytest.mark.usefixtures("brief_estimates", "hub")
def test_what_a_page_shows_runs(page, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(Path("trackio").resolve()))
    run_page(page)


def test_the_sample_log_reads():
    Path("log.csv").write_text(*blocks(ROOT / "docs/offline/logs.md", "csv"))
    facts = datamodules.TransitionData("log.csv", val_fraction=0, test_fraction=0).describe()
    assert (facts["steps"], facts["state_size"], facts["actions"]) == (2, 2, ["left", "right"])


def test_the_reference_is_current():
    assert text_of(KEYS) == runpy.run_path(str(ROOT / "docs/keys.py"))["reference"](), "Run `make docs`."


def entries():
    """Each entry of the reference, as the heading that it stands under, its key and its defaults."""
    sections = re.findall(r"^##+ (.*)\n((?:(?!#).*\n)*)", text_of(KEYS), re.MULTILINE)
    entry = re.compile(r"^- `([\w.]+)` \((.*?)\):", re.MULTILINE)
    return [(heading, *found) for heading, text in sections for found in entry.findall(text)]


def listed_defaults(name):
    """The default of each key that the reference lists for a class, read as a user would read it."""
    defaults = {}
    for heading, key, shown in entries():
        if name in re.split(", | and ", heading):
            variants = [variant.partition(" in ") for variant in shown.split("; ")]
            own = [value for value, _, names in variants if name in re.split(", | and ", names)]
            (default,) = own or [value for value, _, names in variants if not names]
            defaults[key] = default.strip("`")
    return defaults


def test_the_reference_has_each_key_once():
    keys = [key for heading, key, _ in entries() if "." in key or heading == "Every run"]
    assert len(keys) == len(set(keys)) > 100


def test_the_reference_has_every_class_that_a_config_can_name():
    packages = (callbacks, datamodules, lightning_modules, rewards)
    public = {name for package in packages for name in package.__all__ if inspect.isclass(getattr(package, name))}
    assert {name for name in public if not listed_defaults(name)} == NOT_CONFIGURED | set(SECTIONS)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("SFT", "TraderData"),
        ("SFT", "ShapeData"),
        ("GRPO", "SQLData"),
        ("GRPO", "SQLAgentData"),
        ("PPO", "SymbolicData"),
        ("DPO", "PairData"),
        ("KTO", "PairData"),
        ("RewardModel", "TextData"),
        ("IQL", "MarketData"),
        ("IQL", "PositionData"),
        ("IQL", "TransitionData"),
    ],
)
def test_the_reference_has_the_keys_and_defaults_of_the_command_line(model, data, capsys):
    required = [] if model == "IQL" else ["--model.model_name_or_path=required"]
    with pytest.raises(SystemExit):
        cli("fit", "--model", model, *required, "--data", data, "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    del config["trainer"]
    sections = {section: config.pop(section)["init_args"] for section in ("model", "data")}
    sections |= {section: config.pop(section) for section in SECTIONS.values()}
    config |= {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
    assert listed_defaults("Every run") | listed_defaults(model) | listed_defaults(data) == shown


def test_every_key_that_a_page_mentions_exists():
    known = {key for _, key, _ in entries()}
    known |= {f"trainer.{name}" for name in (*inspect.signature(Trainer).parameters, *dir(Trainer))}
    for data in (datamodules.TextData, datamodules.TransitionData):  # the architecture names methods in the same way
        known |= {f"data.{name}" for name, _ in inspect.getmembers(data, inspect.isfunction)}
    for example in ROOT.glob("examples/*.py"):
        arguments = [node.arg for node in ast.walk(ast.parse(text_of(example))) if isinstance(node, ast.arg)]
        known |= {f"{section}.{name}" for section in ("model", "data") for name in arguments}
    text = "".join(map(text_of, PAGES))
    mentioned = re.findall(r"(?:`|--)((?:model|data|trainer|early_stopping|checkpoints|export)\.\w+)", text)
    flags_and_files = (".help", ".py", ".safetensors")
    assert {key for key in mentioned if not key.endswith(flags_and_files)} - known == set()


def anchors(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """Each local link of a page, as the file that it leads to and any anchor."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text_of(page))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for file, anchor in links(page):
            assert file.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(file), f"{page.name} links to {file.name}#{anchor}"


def test_the_pages_that_configs_and_scripts_name_exist():
    files = (*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*.*"), *ROOT.glob("benchmarks/**/*.py"))
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.\w+", text_of(file))}
    assert "docs/results.md" in named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_readme_links_to_every_page_and_every_picture_is_shown():
    readme, *manual = PAGES
    assert {page.resolve() for page in manual} <= {file for file, _ in links(readme)}
    linked = {file for page in PAGES for file, _ in links(page)}
    assert {picture.resolve() for picture in ROOT.glob("docs/**/*.png")} <= linked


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
    (source,) = blocks(REWARDS, "python")
    (command,) = commands(REWARDS)
    Path("numeric.py").write_text(source + RECORDER)
    tiny = (f"--model.model_name_or_path={save_model()}", "--model.max_new_tokens=30", "--data.max_rows=200")
    steps = (f"--trainer.max_steps={updates}", "--trainer.log_every_n_steps=1")
    no_evaluation = ("--data.val_fraction=0", "--data.test_fraction=0")
    cli(*shlex.split(command)[2:], *tiny, *steps, *no_evaluation)
    calls = read_rows("calls.jsonl")
    assert len(calls) == updates
    return calls


def test_the_shown_reward_compares_last_numbers():
    Path("numeric.py").write_text(*blocks(REWARDS, "python"))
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
