"""What keeps the package readable, beyond the imports that import-linter checks."""

import ast
import re
from collections import Counter

from support.running import ROOT

LOWER_LAYERS = ("tasks", "rollouts", "data", "lm", "runtime")
LAYERS = ("command_line", "callbacks", "lightning_modules", "datamodules", *LOWER_LAYERS)


def modules(layers):
    return [file for layer in layers for file in (ROOT / layer).rglob("*.py")]


def classes(layers):
    trees = (ast.parse(file.read_text("utf-8")) for file in modules(layers))
    return [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]


def test_no_two_classes_have_one_name():
    assert [name for name, count in Counter(classes(LAYERS)).items() if count > 1] == []


def test_a_folder_shows_a_dozen_names_at_most():
    folders = {file.parent for file in modules(LAYERS)}
    sizes = {folder: sum(not entry.name.startswith(("_", ".")) for entry in folder.iterdir()) for folder in folders}
    assert {folder: size for folder, size in sizes.items() if size > 12} == {}


def test_no_lower_layer_names_a_base_class_of_the_algorithms():
    bases = [name for name in classes(["lightning_modules"]) if name.endswith("Algorithm")]
    assert len(bases) > 3
    pattern = re.compile(rf"\b({'|'.join(bases)})\b")
    assert [file for file in modules(LOWER_LAYERS) if pattern.search(file.read_text("utf-8"))] == []


def test_every_file_and_name_that_the_architecture_page_shows_exists():
    page = re.sub(r"(?s)```.*?```|## Lightning hooks.*", "", (ROOT / "docs/architecture.md").read_text("utf-8"))
    files = [*modules(LAYERS), *ROOT.glob("*.*")]
    source = " ".join(file.read_text("utf-8") for file in modules(LAYERS))
    for shown in re.findall(r"`([\w./]+)`", page):
        if "/" in shown or shown.endswith((".py", ".toml")):
            assert any(f"/{shown}" in file.as_posix() for file in files), shown
        else:
            assert all(re.search(rf"\b{name}\b", source) for name in shown.split(".")), shown
