"""Do vLLM, llama.cpp and lm-eval give the greedy answers of `predict`, with the commands of docs/running/shipping.md?

python benchmarks/run.py shipping VLLM LLAMA_CPP CONVERTER_PYTHON LLAMA_SERVER LM_EVAL [--folder FOLDER]

It works in a scratch folder, on a CPU, and exits with status 1 if an answer differs.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import httpx2

from support.jobs import free_port
from support.rollouts.servers.real import ENVIRONMENT, START_SECONDS

from harness.processes import ROOT

PAGE = (ROOT / "docs/running/shipping.md").read_text("utf-8")
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32
CAPITALS = dict(
    pair.split(":")
    for pair in """Austria:Vienna Belgium:Brussels Chile:Santiago Cuba:Havana Denmark:Copenhagen Finland:Helsinki
    Hungary:Budapest Iran:Tehran Iraq:Baghdad Ireland:Dublin Kenya:Nairobi Peru:Lima Poland:Warsaw Russia:Moscow
    Sweden:Stockholm Thailand:Bangkok China:Beijing Egypt:Cairo France:Paris Germany:Berlin Greece:Athens Italy:Rome
    Japan:Tokyo Norway:Oslo Portugal:Lisbon Spain:Madrid Canada:Ottawa Turkey:Ankara""".split()
)
TRAINED = 16  # of those. The others are asked, and so are these, whose answers are long and far from the training rows:
OPEN_QUESTIONS = ("Describe a cat.", "Why is the sky blue?", "How do I boil an egg?", "Write a poem on rain.")
OPEN_QUESTIONS += ("What is 12 + 30?", "Name three fruits.", "Traduis « bonjour » en anglais.", "What is Python?")
TRAINING = ("--trainer.max_steps=16", "--data.batch_size=4", "--model.lr=1e-3", "--model.warmup_steps=0")
TRAINING += ("--data.val_fraction=0", "--data.test_fraction=0", f"--model.max_new_tokens={TOKENS}")
VLLM_ON_A_CPU = ("--dtype=float32", "--enforce-eager", "--max-model-len=256", "--max-num-seqs=8")
LLAMA_ON_A_CPU = ("--threads", "1", "--ctx-size", "512", "--parallel", "1")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def shown(start, port=8000):
    """The words of the page's command that starts so."""
    (line,) = [line for line in PAGE.replace("\\\n", "").splitlines() if line.startswith(start)]
    return shlex.split(line.replace("8000", str(port)))


def run(*command, env=OFFLINE):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def train_and_predict():
    """Teach a way of answering that the base does not have. Returns each question with the answer of `predict`."""
    rows = [
        {"question": f"What is the capital of {country}?", "answer": f"Arr, the capital of {country} be {city}, matey!"}
        for country, city in CAPITALS.items()
    ]
    questions = [*(row["question"] for row in rows[TRAINED:]), *OPEN_QUESTIONS]
    if not Path("predictions.jsonl").exists():
        turns = [{"user": row["question"], "assistant": row["answer"]} for row in rows[:TRAINED]]
        write_rows("chat.jsonl", [{"messages": messages(**turn)} for turn in turns])
        write_rows("questions.jsonl", rows[TRAINED:])
        write_rows("prompts.jsonl", [{"messages": messages(user=question)} for question in questions])
        cli = sys.executable, ROOT / "cli.py"
        run(*cli, *shown("python cli.py fit")[2:], *TRAINING, env={})
        run(*cli, *shown("python cli.py export")[2:])
        files = "--data.path=prompts.jsonl", "--output=predictions.jsonl"
        run(*cli, "predict", "--config=runs/sft/version_0/config.yaml", *files)
    return dict(zip(questions, (row["answer"] for row in read_rows("predictions.jsonl")), strict=True))


def messages(**turns):
    return [{"role": role, "content": text} for role, text in turns.items()]


@contextmanager
def serving(program, start, *flags):
    """Start one of the page's servers, and yield a function that has it answer questions."""
    port = free_port()
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)

    def answers(questions, model="mine"):
        body = {"model": model, "temperature": 0, "max_tokens": TOKENS}
        replies = [client.post("/v1/chat/completions", json=body | {"messages": messages(user=q)}) for q in questions]
        return [reply.raise_for_status().json()["choices"][0]["message"]["content"] for reply in replies]

    def is_ready():
        with suppress(httpx2.TransportError):
            return client.get("/health").is_success

    for_training = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    env = os.environ | {name: value for name, value in ENVIRONMENT.items() if name not in for_training}
    with open("server.log", "w") as log:
        line = [program, *shown(start, port)[1:], *flags]
        process = subprocess.Popen(line, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{line} did not start:\n{Path('server.log').read_text()[-3000:]}")
            time.sleep(1)
        assert json.loads(run(*shown("curl", port), "--noproxy", "*"))["choices"]
        yield answers
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def lm_eval(program):
    """Return the score, and each question with its answer."""
    Path("tasks").mkdir(exist_ok=True)
    Path("tasks/questions.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    run(program, *shown("lm-eval run")[1:], "--device=cpu", "--batch_size=4")
    score = json.loads(max(Path("scores").rglob("results*.json")).read_text())["results"]["questions"]
    samples = read_rows(max(Path("scores").rglob("samples*.jsonl")))
    return score["exact_match,none"], {row["doc"]["question"]: row["resps"][0][0] for row in samples}


def check(tools):
    """Print how many answers of each tool are those of `predict`, and return whether all are."""
    expected = train_and_predict()

    def agrees(name, answers, questions=expected):
        different = {q: answer for q, answer in zip(questions, answers, strict=True) if answer != expected[q]}
        print(f"{name}: {len(answers) - len(different)} of {len(answers)} answers are those of predict", flush=True)
        for question, answer in list(different.items())[:2]:
            print(f"  {answer!r} in place of {expected[question]!r}")
        return not different

    results = []
    run(tools.converter_python, tools.llama_cpp / "convert_hf_to_gguf.py", *shown("python llama.cpp/")[2:])
    with serving(tools.llama_server, "llama-server", *LLAMA_ON_A_CPU) as answers:
        results.append(agrees("llama.cpp, f16", answers(expected)))
    score, answered = lm_eval(tools.lm_eval)
    results.append(agrees(f"lm-eval, with an exact_match of {score:.2f}", list(answered.values()), answered))
    with serving(tools.vllm, "vllm serve merged", *VLLM_ON_A_CPU) as answers:
        results.append(agrees("vLLM, merged", answers(expected)))
    with serving(tools.vllm, f"vllm serve {BASE}", *VLLM_ON_A_CPU) as answers:
        results.append(agrees("vLLM, the adapter", answers(expected)))
        results.append(not agrees("vLLM, the untrained base", answers(expected, BASE)))
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, about in {
        "vllm": "The program vllm. `make vllm-check` builds one for a CPU.",
        "llama_cpp": "llama.cpp's source tree.",
        "converter_python": "A Python with the dependencies of its converter.",
        "llama_server": "The program llama-server.",
        "lm_eval": "The program lm-eval.",
    }.items():
        parser.add_argument(name, type=lambda given: Path(given).absolute(), help=about)
    parser.add_argument("--folder", help="A folder to work in, whose trained model is used again.")
    tools = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(tools.folder or scratch):
        raise SystemExit(not check(tools))


if __name__ == "__main__":
    main()
