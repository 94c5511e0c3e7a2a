"""`predict --samples`, `chat` and `generate`, which write through one implementation."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.command_line.chat import printable
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import GRPO, SFT
from litpolicy.lightning_modules.language.answering.answerer import Answerer
from litpolicy.lm.sampling.requests import Answer
from support.jobs import on_two_processes
from support.models import chat, chats, grpo_line, pair_line, pairs, save_model, sft_line, write_rows
from support.running import SMALL_IQL, UNSCORED, cli, fit

QUESTIONS = ["is 3 even?", "is 14 even?", "why not?"]
SYSTEM = "be kind"


@pytest.fixture(scope="module")
def run():
    """A run with a system prompt, whose data is gone."""
    line = sft_line(Path(save_model()).resolve(), write_rows(chats()))
    folder = fit(*line, *UNSCORED, "--model.lora=null", f"--data.system_prompt={SYSTEM}")
    Path("rows.jsonl").unlink()
    return folder.resolve()


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().split("\n")[:-1]]


def predict_line(run, rows=None):
    data = write_rows(rows or [{"messages": chat(question)} for question in QUESTIONS], "asked.jsonl")
    return "predict", f"--config={run}/config.yaml", f"--data.path={data}", "--output=answers.jsonl"


def predicted(run, *flags, rows=None):
    cli(*predict_line(run, rows), *flags)
    return lines_of("answers.jsonl")


def stock_answer(run, messages):
    model, tokenizer = (kind.from_pretrained(run / "export") for kind in (AutoModelForCausalLM, AutoTokenizer))
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode(ids[:-1] if ids[-1] in model.generation_config.eos_token_id else ids)


@pytest.fixture
def talk(monkeypatch, capsys):
    """Pipe some bytes into `chat`, and return what it prints."""

    def run_chat(run, typed, *flags, is_a_terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(typed), "utf-8")
        stdin.isatty = lambda: is_a_terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        capsys.readouterr()
        cli("chat", f"--config={run}/config.yaml", *flags)
        return capsys.readouterr()

    return run_chat


@pytest.fixture
def asked(monkeypatch):
    """Every prompt that is answered, with its answer."""
    seen = []
    answer = Answerer.answer

    def recording(self, prompts, samples):
        groups = answer(self, prompts, samples)
        seen.append((prompts[0], groups[0][0].text))
        return groups

    monkeypatch.setattr(Answerer, "answer", recording)
    return seen


def test_samples_depend_on_the_seed_and_not_on_batches_or_processes(run):
    lines = predicted(run, "--samples=5")
    assert [(line["row"], line["sample"]) for line in lines] == [(row, n) for row in range(3) for n in range(5)]
    assert len({line["answer"] for line in lines}) > 8
    on_two_processes(*predict_line(run), "--samples=5", "--data.batch_size=1")
    assert lines_of("answers.jsonl") == lines
    assert predicted(run, "--samples=2", "--seed_everything=1") != [line for line in lines if line["sample"] < 2]

    algorithm = SFT.load_from_checkpoint(run / "checkpoints/last.ckpt")
    algorithm.seed = 42
    fewer = algorithm.generate(QUESTIONS, samples=2)
    assert [text for group in fewer for text in group] == [line["answer"] for line in lines if line["sample"] < 2]
    assert algorithm.generate(QUESTIONS[0], temperature=1.0) == fewer[0][0]
    assert algorithm.generate(QUESTIONS, samples=2, seed=7) != fewer


def test_cold_samples_are_greedy_and_a_row_that_cannot_be_answered_keeps_its_lines(run):
    rows = [{"messages": chat("why " * 3000)}, {"messages": chat(QUESTIONS[0])}]
    lines = predicted(run, "--samples=2", "--temperature=1e-4", rows=rows)
    greedy = stock_answer(run, chat(QUESTIONS[0], system=SYSTEM))
    assert [(line["answer"], bool(line["note"])) for line in lines] == [("", True)] * 2 + [(greedy, False)] * 2


def test_a_prompt_is_computed_once_for_all_its_samples(run):
    algorithm = SFT.load_from_checkpoint(run / "checkpoints/last.ckpt")
    algorithm.generate("first come the checks of the fast paths")
    counts = []
    embeddings = algorithm.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    algorithm.generate(QUESTIONS[0], max_new_tokens=1)
    once = sum(counts)
    algorithm.generate(QUESTIONS[0], max_new_tokens=1, samples=50)
    assert sum(counts) == 2 * once > 20


def test_chat_answers_as_predict_and_transformers_do_and_keeps_the_history(run, talk, asked):
    before = {file: file.stat().st_mtime_ns for file in run.parent.rglob("*")}
    printed = talk(run, "\ufeffis 3 even?\r\n\r\nsure?\r\n/clear\r\nis 14 even?".encode())
    assert before == {file: file.stat().st_mtime_ns for file in run.parent.rglob("*")}
    assert list(Path().iterdir()) == []
    texts = [text for _, text in asked]
    assert printed.out == "".join(f"{text}\n" for text in texts)
    conversations = [chat(QUESTIONS[0]), chat(QUESTIONS[0], texts[0], "sure?"), chat(QUESTIONS[1])]
    assert [prompt for prompt, _ in asked] == conversations
    assert texts == [stock_answer(run, [*chat(system=SYSTEM), *messages]) for messages in conversations]
    lines = predicted(run, rows=[{"messages": messages} for messages in conversations])
    assert [line["answer"] for line in lines] == texts
    assert "sample" not in lines[0]


def test_a_model_cannot_send_commands_to_the_terminal(run, talk, monkeypatch):
    text = "\x1b]0;title\x07\x9b2J\rover\u202e\tkept\nü"
    monkeypatch.setattr(Answerer, "answer", lambda *_: [[Answer(text, text, stopped=True)]])
    assert talk(run, b"hi").out == "\\x1b]0;title\\x07\\x9b2J\\rover\\u202e\tkept\nü\n"


def test_a_history_past_the_context_ends_a_pipe_and_not_a_terminal(run, talk, asked, capsys):
    typed = b"hi\n" + b"why " * 3000 + b"\nsure?\n"
    with pytest.raises(SystemExit, match="2"):
        talk(run, typed)
    assert "fills the context" in capsys.readouterr().err
    asked.clear()
    assert "/clear starts a new one." in talk(run, typed, "--temperature=0.8", is_a_terminal=True).err
    assert [turn["content"] for turn in asked[-1][0][::2]] == ["hi", "sure?"]


def test_ctrl_c_and_input_that_is_no_text_end_the_chat(run, talk, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        talk(run, "hi\n".encode("utf-16"))
    assert "Save it as UTF-8" in capsys.readouterr().err

    def interrupt(prompt):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", interrupt)
    with pytest.raises(SystemExit, match="130"):
        talk(run, b"", is_a_terminal=True)


def test_a_run_on_plain_prompts_is_asked_in_that_form(talk, asked):
    rows = [{"prompt": f"say {i}"} for i in range(12)]
    run = fit(*grpo_line(save_model(), write_rows(rows)), *UNSCORED, "--trainer.max_steps=1", "--model.top_k=1")
    shutil.rmtree(run / "export")
    assert "each line is answered by itself" in talk(run, b"say 0\nsay 1\n").err
    lines = predicted(run, "--samples=2", rows=rows[:2])  # under the run's own top_k, every sample is greedy
    assert [(line["prompt"], line["answer"]) for line in lines] == [asked[0]] * 2 + [asked[1]] * 2


def test_a_chat_from_another_folder_prints_only_its_answers(talk, asked, monkeypatch):
    run = fit(*sft_line(save_model(), write_rows(chats())), *UNSCORED, "--trainer.max_steps=1").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    printed = talk(run, b"hi\n")
    assert "taken from where the run was started" in printed.err
    assert printed.out == f"{printable(asked[0][1])}\n"


def test_what_writes_no_text_and_numbers_out_of_range_are_refused(run, refused):
    reward = pair_line("reward", save_model(), write_rows(pairs(), "pairs.jsonl"))
    for line, name in ((SMALL_IQL, "IQL"), (reward, "RewardModel")):
        assert f"{name} writes none" in refused("chat", *line)
        assert f"{name} writes none" in refused("predict", *line, "--samples=2")
    assert "from 1 to 10,000, not 0" in refused(*predict_line(run), "--samples=0")
    assert "Add --samples" in refused(*predict_line(run), "--temperature=0.5")
    assert "above 0" in refused(*predict_line(run), "--samples=1", "--temperature=0")
    assert "Leave it out of fit" in refused("fit", *sft_line(), "--samples=2")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (3, "takes a string"),
        (["a", None], "takes a string"),
        (["a", " "], "Prompt 1: it is empty"),
        (chat("a", "b"), "nothing to answer"),
    ],
)
def test_generate_refuses_what_is_no_prompt(run, prompt, message):
    with pytest.raises(UsageError, match=message):
        SFT(run / "export").generate(prompt)


def test_generate_uses_the_tools_of_a_run_and_refuses_its_environment():
    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: One.
            b: The other.
        """
        return a + b

    class Game:
        def reset(self, **row):
            return "go"

        def step(self, action):
            return "", 0.0, True

    model = save_model(max_position_embeddings=2048)
    agent = GRPO(model, tools=add, chat_template="chatml_tools", max_new_tokens=3)
    ((answer,),) = agent.answerer().answer(["hi"], None)
    assert "Add two numbers" in agent.lm.tokeniser.decode(answer.episode.prompt)
    assert [message["role"] for message in agent.answerer().as_messages(answer)] == ["assistant"]
    with pytest.raises(UsageError, match="Use predict"):
        GRPO(model, environment=Game).generate("hi")
