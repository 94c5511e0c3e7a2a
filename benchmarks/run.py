"""Run a benchmark of docs/results.md by its name. With no name, list them all.

python benchmarks/run.py [NAME [ARGUMENT ...]]

A script in one of these folders is a benchmark if its docstring shows this command. So is each section of
docs/results.md that gives `python cli.py` commands: it is named after its heading, its commands run in the working
folder, and any arguments are added to each of them.
"""

import ast
import os
import re
import runpy
import sys
from difflib import get_close_matches
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
# Within a section's commands, `python cli.py` is this interpreter on this checkout, followed by the arguments.
PRELUDE = 'interpreter=$1 cli=$2; shift 2; extra=("$@"); python() { shift; "$interpreter" "$cli" "$@" "${extra[@]}"; }'


def docstring(file):
    return ast.get_docstring(ast.parse(file.read_text("utf-8"))) or ""


def scripts():
    """The file of each script, by name."""
    files = sorted(FOLDER.glob("*/*.py"))
    return {file.stem: file for file in files if f"benchmarks/run.py {file.stem}" in docstring(file)}


def recipes(page):
    """The shell commands of each section that runs the command line itself, by name."""
    found = {}
    for heading, text in re.findall(r"^##+ (.+)\n((?:(?!##+ ).*\n)*)", page, re.MULTILINE):
        spans = re.findall(r"```\w*\n(.*?)```|`(python cli\.py [^`]*)`", text, re.DOTALL)
        commands = [block.strip() or " ".join(inline.split()) for block, inline in spans]
        if commands := [command for command in commands if "python cli.py" in command]:
            found["_".join(re.findall("[a-z0-9]+", heading.lower()))] = "\n".join(commands)
    return found


def show(files, sections):
    print(__doc__)
    for folder in dict.fromkeys(file.parent for file in files.values()):
        print(f"{folder.name}/: {docstring(folder / '__init__.py')}")
        for name, file in files.items():
            if file.parent == folder:
                print(f"  {name:24} {docstring(file).splitlines()[0]}")
    print("docs/results.md: What the shipped recipes reach.")
    for name, commands in sections.items():
        configs = dict.fromkeys(re.findall(r"--config[ =](\S+)", commands))
        print(f"  {name:24} {', '.join(configs)}")


def run_script(file, arguments):
    if "--help" in arguments and "import argparse" not in file.read_text("utf-8"):
        print(docstring(file))
        return
    runpy.run_path(str(ROOT / "cli.py"))  # makes this checkout the package `litpolicy`
    sys.path.append(str(ROOT / "tests"))  # some use the tests' tiny models and jobs
    sys.argv[1:] = arguments
    runpy.run_module(f"{file.parent.name}.{file.stem}", run_name="__main__", alter_sys=True)


def main(name="--help", *arguments):
    files = scripts()
    sections = recipes((ROOT / "docs/results.md").read_text("utf-8"))
    sections = {section: commands for section, commands in sections.items() if section not in files}
    if name in ("-h", "--help"):
        show(files, sections)
    elif name in files:
        run_script(files[name], arguments)
    elif name in sections and "--help" in arguments:
        print(sections[name])
    elif name in sections:
        script = f"{PRELUDE}\n{sections[name]}"
        os.execvp("bash", ["bash", "-e", "-c", script, name, sys.executable, str(ROOT / "cli.py"), *arguments])
    else:
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, [*files, *sections], 1))
        print(f"Error: there is no benchmark {name}.{hint} Give no name to list them.", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
