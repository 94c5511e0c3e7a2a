"""The reward for code. Each misbehaving answer is bounded in itself, and is right but for what the sandbox stops."""

import gzip
import json
import socket
from pathlib import Path

import pytest

from litpolicy.tasks.rewards import code_answers, code_tests
from support.sandbox import needs_sandbox

pytestmark = needs_sandbox
PROMPT = 'import math\n\n\ndef double(x):\n    """Return twice x."""\n'
TEST = "def check(candidate):\n    assert candidate(2) == 4\n    assert abs(candidate(5) - 10) < 1e-9\n"
RIGHT = "def double(x):\n    return 2 * x\n"
WRONG = "def double(x):\n    return 4\n"


def scores(*answers, test=TEST, entry_point="double", prompt=PROMPT):
    count = len(answers)
    return code_tests(answers, test=[test] * count, entry_point=[entry_point] * count, prompts=[prompt] * count)


def test_every_humaneval_solution_passes(real_data):
    with gzip.open(real_data / "humaneval/HumanEval.jsonl.gz", "rt") as lines:
        rows = [json.loads(line) for line in lines]
    columns = {name: [row[name] for row in rows] for name in ("test", "entry_point")}
    solutions = [row["canonical_solution"] for row in rows]
    assert code_tests(solutions, prompts=[row["prompt"] for row in rows], **columns) == [1] * 164


@pytest.mark.parametrize("prompt", [PROMPT, [{"role": "user", "content": f"Finish it:\n```python\n{PROMPT}```"}]])
def test_code_is_found_in_each_form(prompt):
    bodies = ["    y = x\n    return x + y", "y = x\n    return x + y", "y = x\nreturn math.floor(x + y)"]
    fenced = [f"Not\n```\n{WRONG}```\nbut\n```python\n{RIGHT}```\nUse:\n```python\ndouble(1)\n```", f"```py\n{RIGHT}"]
    assert scores(RIGHT, *bodies, *fenced, "```python\n    return 2 * x\n```", prompt=prompt) == [1] * 7
    assert scores(WRONG, "", "I cannot.", prompt=prompt) == [0] * 3


@pytest.mark.parametrize(
    "test",
    [
        ["assert double(2) == 4", "assert math.isclose(double(5), 10)"],
        TEST + "check(double)",
        "def test_it():\n assert double(5) == 10\nif __name__ == '__main__':\n test_it()",
        "import unittest\nclass Case(unittest.TestCase):\n def test_it(self): self.assertEqual(double(5), 10)\n"
        "unittest.main()",
        "class TestIt:\n def test_it(self): assert double(5) == 10",
    ],
)
def test_tests_run_in_each_form(test):
    assert scores(RIGHT, WRONG, test=test, entry_point=None, prompt="Write double.") == [1, 0]


def test_a_row_without_working_tests_is_not_a_zero():
    for test in (None, " ", [], float("nan"), "assert (", "x = 1", "import not_installed\nassert double(1)", TEST):
        assert scores(RIGHT, "(", test=test, entry_point=None, prompt="") == [None, None], test


def test_data_objects_errors_and_callbacks_reach_the_tests():
    answer = """
def same(x): return x
def grow(items, f): items.append(f(1))
class Counter:
    def __init__(self): self.n = 0
    def upto(self, n): yield from range(self.n, n)
"""
    test = """
from fractions import Fraction
for x in (None, True, 7**9000, 1j, b"a", "é", (1, [2.0]), {(1,): {2}}, range(3), Fraction(1, 3), float("inf")):
    assert same(x) == x and type(same(x)) is type(x)
items = []
grow(items, lambda x: x + 1)
counter = Counter()
counter.n = 1
assert items == [2] and list(counter.upto(3)) == [1, 2]
try: grow(None, abs)
except AttributeError: pass
else: assert False
"""
    assert scores(answer, test=test, entry_point=None, prompt="") == [1]


def test_a_pass_cannot_be_forged():
    forgeries = [
        "import sys; sys.exit(0)\n" + RIGHT,
        "import os; os._exit(0)\n" + RIGHT,
        "import os, sandbox.channel\ndef double(x): os._exit(sandbox.channel.PASSED)",
        "print('ready passed OK', flush=True)\n" + WRONG,
        "import builtins; abs = builtins.abs = lambda x: 0\ncheck = lambda f: None\n" + WRONG,
        "class Any:\n __eq__ = __lt__ = lambda *_: True\n __sub__ = lambda *_: 0\ndef double(x): return Any()",
        "class Any(int):\n __eq__ = lambda *_: True\n __sub__ = lambda *_: 0\ndef double(x): return Any()",
    ]
    assert scores(*forgeries) == [0] * len(forgeries)
    helper = "def half(x): return x / 2\n" + PROMPT
    assert scores(RIGHT, WRONG + "half = lambda x: 5", test="assert half(double(5)) == 5", prompt=helper) == [1, 0]
    assert scores(RIGHT, "def double(x): raise StopIteration", test="assert all(map(double, [1, 2]))") == [1, 0]
    expects_error = "try: double(None)\nexcept BaseException: pass\nelse: assert False"
    assert scores(RIGHT, "def double(x): raise SystemExit", "(", test=expects_error) == [1, 0, 0]


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("import time\nwhile time.process_time() < 3: pass", {"cpu_seconds": 1}),
        ("import time; time.sleep(20)", {"clock_seconds": 4}),
        ("import os\nfor _ in range(3):\n if os.fork() == 0: os._exit(0)", {}),
        ("import threading; threading.Thread(target=int).start()", {}),
        ("x = bytearray(200 << 20)", {"memory_bytes": 128 << 20}),
        ("import os; os.write(os.memfd_create('x'), b'x')", {}),
        ("for i in range(20):\n with open(f'{i}', 'wb') as file: file.write(bytes(1 << 20))", {}),
        ("import time\nfor i in range(2000): open(f'{i}', 'w').close()\ntime.sleep(3)", {}),
        ("for _ in range(20): print('x' * (1 << 20))", {}),
    ],
)
def test_an_answer_past_a_limit_fails(code, limit, monkeypatch, capfd):
    monkeypatch.setattr(code_answers, "LIMITS", code_answers.LIMITS._replace(**limit))
    assert scores(f"{code}\n{RIGHT}", f"open('0', 'w').write('x'); print('x')\n{RIGHT}") == [0, 1]
    assert capfd.readouterr() == ("", "")
    assert not Path("0").exists()


def test_an_answer_reaches_nothing_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    private, new = tmp_path / "private", tmp_path / "new"
    private.write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open({str(private)!r}).read()",
            f"open({str(new)!r}, 'w').close()",
            "import os; os.environ['PRIVATE']",
            f"import socket; socket.create_connection({server.getsockname()}, 2)",
        ]
        assert scores(*(f"{attempt}\n{RIGHT}" for attempt in attempts)) == [0] * len(attempts)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not new.exists()


def test_only_the_interpreter_is_there_and_only_its_folder_is_writable():
    answer = """
import hashlib, os, sqlite3, zlib
def writable(): return [p for p in ("/", "/tmp", os.__file__, "/harness/sandbox") if os.access(p, os.W_OK)]
def folders(): return set(os.listdir("/"))
"""
    test = "assert writable() == ['/tmp'] and folders() <= {'tmp', 'python', 'harness', 'lib', 'lib64'}"
    assert scores(answer, test=test, entry_point=None, prompt="") == [1]
