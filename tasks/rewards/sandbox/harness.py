"""The sandbox's first process. It runs a row's tests, and its exit status is the verdict.

The answer runs in a child, which is forked before the tests are read. So it can neither see them nor patch what they
use, and the kernel lets it neither kill nor trace the first process.
"""

import ast
import builtins
import importlib
import json
import operator
import os
import random
import signal
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from .channel import FAILED, PASSED, UNTESTED, CallChannel, call, fail
from .limits import Limits, confine, hide_memory
from .programs import PromptCode, answer_program, parsed, prompt_code

READY = b"ready"  # printed once the limits hold, which tells a failed answer from a failed sandbox
FOLDER = "/tmp"


def serve_answer(reading: int, writing: int) -> NoReturn:
    """Be the answer's process."""
    module = sys.modules["answer"] = ModuleType("answer")

    def load(answer: str, prompt: tuple[str, str, str], entry_point: str) -> None:
        for source in answer_program(answer, PromptCode(*prompt), entry_point):
            exec(source, vars(module))

    operations: dict[str, Callable[..., Any]] = {"load": load, "call": call, "getitem": operator.getitem}
    operations |= {name: getattr(builtins, name) for name in ("getattr", "setattr", "iter", "next", "len", "bool")}
    operations["find"] = lambda name: eval(name, vars(module))
    CallChannel(reading, writing, operations).serve()
    fail()


class AnswerNames(dict[str, Any]):
    """The tests' built-in names. One that neither Python nor the tests have is looked up in the answer."""

    def __init__(self, channel: CallChannel, modules: set[str], *program: object) -> None:
        super().__init__(vars(builtins))
        self.channel, self.modules, self.program = channel, modules, program
        self.is_loaded = False

    def __missing__(self, name: str) -> Any:
        if name in self.modules:  # tests may rely on the answer's imports, but never get its version of one
            return importlib.import_module(name)
        return self.find(name)

    def find(self, expression: str) -> Any:
        """Evaluate an expression among the answer's names, after running the answer if it has not run."""
        try:
            if not self.is_loaded:
                self.is_loaded = True
                self.channel.ask("load", *self.program)
            return self.channel.ask("find", expression)
        except Exception:  # a test that expects an error must not take this one for it
            fail()


def verdict(channel: CallChannel, answer: str, prompt: str, test: str, entry_point: str) -> int:
    """Run the tests. If they end without having used the answer, even by an error, they say nothing of it."""
    tree, given = parsed(test), prompt_code(prompt)
    if tree is None:
        return UNTESTED
    entry_point = entry_point or given.unfinished
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = {node.id for node in owners if isinstance(node, ast.Name)} & sys.stdlib_module_names
    names = AnswerNames(channel, modules, answer, given, entry_point)
    scope: dict[str, Any] = {"__builtins__": names, "__name__": "__main__"}
    try:
        if entry_point:  # the tests use the prompt's own helpers, which the answer cannot replace
            exec(given.definitions, scope)
            for name in compile(entry_point, "<entry_point>", "eval").co_names:
                scope.pop(name, None)
                names.pop(name, None)
        random.seed(0)  # random tests are the same for every answer
        exec(compile(_without_unittest_main(tree), "<test>", "exec"), scope)
        _run_defined_tests(tree, scope, lambda: names.find(entry_point) if entry_point else os._exit(UNTESTED))
    except BaseException:
        return FAILED if names.is_loaded else UNTESTED
    return PASSED if names.is_loaded else UNTESTED


def _run_defined_tests(tree: ast.Module, scope: dict[str, Any], candidate: Callable[[], Any]) -> None:
    """Run the tests that the source defines and never calls: `check`, `test…` functions and test classes."""
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    called = {node.id for node in calls if isinstance(node, ast.Name)}
    for name in (node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)):
        test = scope[name]
        if isinstance(test, FunctionType):
            if (name == "check" or name.startswith("test")) and name not in called:
                test(candidate()) if test.__code__.co_argcount else test()
        elif (
            (unittest := sys.modules.get("unittest")) and isinstance(test, type) and issubclass(test, unittest.TestCase)
        ):
            assert unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult()).wasSuccessful()
        elif name.startswith("Test") and name not in called:
            for method in (method for method in dir(test) if method.startswith("test")):
                getattr(test(), method)()


def _without_unittest_main(tree: ast.Module) -> ast.Module:
    """Empty each call of `unittest.main`, which would look for tests in this file and then exit."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and ast.unparse(node).startswith("unittest.main("):
            node.value = ast.copy_location(ast.Constant(None), node)
    return tree


def _leave_the_callers_pipes() -> None:
    """Read nothing, and print to a file without a name, which counts against the disk's limit."""
    for number in range(3):
        file = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR)
        os.dup2(file, number)
        os.close(file)


def _watch_files(limit: int) -> None:
    """Count the folder's files often, since its size does not limit empty ones."""

    def count(*_: object) -> None:
        disk = os.statvfs(FOLDER)
        if disk.f_files - disk.f_ffree > limit:
            fail()

    signal.signal(signal.SIGALRM, count)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)


def main() -> NoReturn:
    """Take the limits from the arguments and the row from the input."""
    limits = Limits(*map(int, sys.argv[1:]))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # only a signal with a handler reaches a first process
    hide_memory()
    (from_tests, to_answer), (from_answer, to_tests) = os.pipe(), os.pipe()
    if os.fork() == 0:
        try:
            os.close(to_answer)
            os.close(from_answer)
            confine(limits)
            _leave_the_callers_pipes()
            os.write(to_tests, READY)
            serve_answer(from_tests, to_tests)
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
        finally:
            fail()
    os.close(from_tests)
    os.close(to_tests)
    confine(limits)
    if os.read(from_answer, len(READY)) != READY:
        fail()
    row = json.load(sys.stdin)
    os.write(1, READY)
    _leave_the_callers_pipes()
    _watch_files(limits.files)
    os._exit(verdict(CallChannel(from_answer, to_answer, {"call": call}), **row))


if __name__ == "__main__":
    main()
