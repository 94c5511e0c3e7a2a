"""The manual: its commands and its Python run, its links lead somewhere, and it names the keys that exist."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest
from lightning.pytorch import Trainer

from litpolicy import callbacks, datamodules, lightning_modules
from support.manual import small, write_named_files
from support.models import save_model, write_rows
from support.running import ROOT, cli, report

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# `.ci/run` is the first. The others are run by test_clusters.py, or need no more than the environment that this has.
ELSEWHERE = (
    "make test",
    "make gpu-check",
    "python tests/simulated_cuda/",
    "torchrun ",
    "source .venv/bin/activate",
    "python benchmarks/",
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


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


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh") and p.stem != "rewards"], ids=lambda p: p.stem)
def test_what_a_page_shows_runs(page, monkeypatch, hub):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRACKIO_DIR", str(Path("trackio").resolve()))
    write_named_files()
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text)  # its first line is a comment with its name
    variables = {"HF_USER": "tester"}
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if not line.startswith(ELSEWHERE):
            run_line(line, variables)
    for source in blocks(page, "python"):
        Path("shown.py").write_text(source)
        runpy.run_path("shown.py")
    for name in ("rloo", "sums"):
        sys.modules.pop(name, None)
    assert list(Path("runs").glob("*/*/report.html")) or page.stem in ("speed", "gpus")


def test_the_sample_log_reads():
    Path("log.csv").write_text(*blocks(ROOT / "docs/logs.md", "csv"))
    facts = datamodules.TransitionData("log.csv", val_fraction=0, test_fraction=0).describe()
    assert (facts["steps"], facts["state_size"], facts["actions"]) == (2, 2, ["left", "right"])


def keys(*classes):
    constructors = (cls.__init__ for leaf in classes for cls in getattr(leaf, "__mro__", ()))
    named = (p for f in constructors if inspect.isfunction(f) for p in inspect.signature(f).parameters.values())
    return {p.name for p in named if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)} - {"self"}


def test_every_key_that_is_named_exists_and_every_algorithm_key_is_named():
    text = "".join(page.read_text() for page in PAGES)
    public = {"model": lightning_modules, "data": datamodules}
    known = {name: keys(*(getattr(package, cls) for cls in package.__all__)) for name, package in public.items()}
    known |= {"trainer": keys(Trainer), "early_stopping": keys(callbacks.EarlyStopping)}
    known |= {"export": keys(callbacks.Export), "checkpoints": keys(callbacks.Checkpoints)}
    named = set(re.findall(rf"(?:`|--)({'|'.join(known)})\.(\w+)", text))
    others = {"help", "safetensors", "predict", "log_dir", "largest"}  # a flag, a file, Python, and an example's key
    assert {(section, key) for section, key in named if key not in known[section] | others} == set()
    algorithms = keys(*(getattr(lightning_modules, name) for name in ("SFT", "GRPO", "PPO", "IQL")))
    assert {key for key in algorithms if not re.search(rf"`(model\.)?{key}[`:]", text)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("rows", ["made up", "gsm8k"])
def test_train_on_your_own_reward(request, rows):
    (source,), (command,) = blocks(ROOT / "docs/rewards.md", "python"), blocks(ROOT / "docs/rewards.md", "sh")
    assert len(source.splitlines()) <= 10
    Path("numeric.py").write_text(source)
    answers = [[{"content": text}] for text in ("2 + 2 is 1,200.", "-3.0", "none", "1200 or 7")]
    golds = ["so 600*2\n#### 1200", "#### -3", "#### 5", "#### 1,200"]
    assert runpy.run_path("numeric.py")["correct"](answers, golds) == [1, 1, 0, 0]

    if rows == "gsm8k":
        Path("train.jsonl").symlink_to(request.getfixturevalue("real_data") / "gsm8k/train.jsonl")
    else:
        write_rows([{"question": f"{i} % 9?", "answer": f"#### {i % 9}"} for i in range(200)], "train.jsonl")
    small = (f"--model.model_name_or_path={save_model()}", "--model.max_new_tokens=30", "--trainer.max_steps=8")
    cli(*shlex.split(command.replace("\\\n", ""))[2:], *small, "--data.max_rows=200")
    train = report(Path("runs/grpo/version_0"))["results"]["train"]
    assert 0 <= train["reward/correct"] < 0.5
    assert train["reward/correct"] > 0 or rows == "gsm8k"  # a random model hits a single digit now and then
