"""What the wheel lists and declares, against the source."""

import ast
import re
import sys
import tomllib

from support.running import ROOT


def source_files():
    packages = [top for top in ROOT.iterdir() if (top / "__init__.py").is_file()]
    return [*ROOT.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]


def test_every_subpackage_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [folder for folder in ROOT.iterdir() if (folder / "__init__.py").is_file()]
    found = [file.parent.relative_to(ROOT) for top in tops for file in top.rglob("__init__.py")]
    assert sorted(listed) == sorted(["litpolicy", *(".".join(("litpolicy", *folder.parts)) for folder in found)])


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = [*project["dependencies"], *project["optional-dependencies"]["trackio"]]
    declared = {re.split(r"[\[<>=]", name)[0].replace("-", "_") for name in named}
    declared |= {"litpolicy", "PIL", "sklearn", "yaml", "triton"}  # a CUDA build of torch brings its own Triton
    nodes = [node for file in source_files() for node in ast.walk(ast.parse(file.read_text()))]
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.split(".")[0] for name in imported} - declared - sys.stdlib_module_names == set()


def test_no_source_reads_lightnings_copy_of_the_settings():
    nodes = [node for file in source_files() for node in ast.walk(ast.parse(file.read_text()))]
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and "hparams" in node.attr]


def test_the_oldest_peft_that_is_allowed_is_one_that_transformers_loads_our_adapters_with():
    from packaging.version import Version
    from transformers.integrations.peft import MIN_PEFT_VERSION

    (bound,) = re.findall(r'"peft>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert Version(bound) >= Version(MIN_PEFT_VERSION)
