"""Finding the code in a prompt and an answer. It runs in the sandbox, since compiling can take any time and memory."""

import ast
import re
from typing import NamedTuple

_FENCED = re.compile(r"^( *)```[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:^ {0,3}\1? *```[ \t]*$|\Z)", re.MULTILINE | re.DOTALL)
_PYTHON = ("", "py", "python", "python3")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_INDENT = "    "


class PromptCode(NamedTuple):
    """The code of a prompt."""

    text: str = ""  # which a body would continue
    definitions: str = ""  # its imports, constants, functions and classes
    unfinished: str = ""  # the name of its last function, if that has no body yet


def python_blocks(text: str) -> list[str]:
    """Return a text's fenced Python, or the whole text if it has none."""
    found = _FENCED.findall(text.replace("\r\n", "\n"))
    blocks = [re.sub(rf"(?m)^{margin}", "", code) for margin, language, code in found if language.lower() in _PYTHON]
    return [block for block in blocks if block.strip()] or [text]


def prompt_code(prompt: str) -> PromptCode:
    """Read the prompt as code, or else the last of its blocks that defines something."""
    for text in (prompt, *reversed(python_blocks(prompt))):
        text = text.rstrip() + "\n"
        tree = parsed(text) or parsed(f"{text}{_INDENT}pass") or parsed(f"{text}{_INDENT * 2}pass")
        if tree and any(isinstance(node, _DEFINITIONS) for node in tree.body):
            kept = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
            tree.body = [node for node in tree.body if isinstance(node, kept)]
            last = tree.body[-1]
            unfinished = last.name if isinstance(last, ast.FunctionDef) and all(map(_does_nothing, last.body)) else ""
            return PromptCode(text, ast.unparse(tree), unfinished)
    return PromptCode()


def answer_program(answer: str, prompt: PromptCode, entry_point: str) -> list[str]:
    """Return the sources to run in turn: the prompt's definitions and the answer, or the prompt with its new body."""
    blocks = [answer] if parsed(answer) else python_blocks(answer)
    name = re.escape(entry_point.rpartition(".")[2]) or r"\w"
    defining = [block for block in blocks if re.search(rf"(?:\bdef|\bclass) +{name}|(?m:^){name} *=", block)]
    code = (defining or blocks)[-1]
    if not (defining and parsed(code)) and prompt.text:
        # A body comes as it would follow the prompt, or without its first line's indent, or without any.
        for body in (code, _INDENT + code.lstrip(), re.sub(r"(?m)^", _INDENT, code)):
            if body.lstrip("\n").startswith((" ", "\t")) and parsed(prompt.text + body):
                return [prompt.text + body]
    return [prompt.definitions, code]


def parsed(source: str) -> ast.Module | None:
    """Parse a program, or return None if it does not compile."""
    try:
        tree = ast.parse(source)
        compile(tree, "<code>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tree


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
