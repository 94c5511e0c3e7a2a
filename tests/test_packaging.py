import tomllib

from support.running import ROOT


def test_every_subpackage_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [folder for folder in ROOT.iterdir() if (folder / "__init__.py").is_file()]
    found = [file.parent.relative_to(ROOT) for top in tops for file in top.rglob("__init__.py")]
    assert sorted(listed) == sorted(["litpolicy", *(".".join(("litpolicy", *folder.parts)) for folder in found)])
