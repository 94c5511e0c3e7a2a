"""What formula.yaml finds, beside the same search without training.

python benchmarks/run.py formulas nguyen|laws|tuning [NAME ...] [--samples 50000] [--no-control] [--flags ...]

A formula is recovered if SymPy proves it equal to the true one, once constants are rounded to nine digits. The settings
were chosen on `tuning`. Each search has one thread.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
import yaml

from litpolicy.tasks.symbolic.problems import NGUYEN

from harness.processes import ROOT, report_of, trained

# Each has its formula, and the range of each column.
LAWS = {
    "gravity": ("6.674e-11*m1*m2/r**2", {"m1": (1e22, 6e24), "m2": (1e20, 7e22), "r": (1e8, 9e8)}),
    "ideal_gas": ("8.314*n*T/V", {"n": (0.5, 5), "T": (200, 600), "V": (0.001, 0.05)}),
    "pendulum": ("6.2832*sqrt(L/g)", {"L": (0.1, 3), "g": (1.6, 25)}),
    "kepler": ("7.691e5*sqrt(a**3/M)", {"a": (5e10, 8e11), "M": (5e29, 9e30)}),
    "stefan_boltzmann": ("5.67e-8*A*T**4", {"A": (0.01, 2), "T": (300, 3000)}),
    "arrhenius": ("2.5e11*exp(-9020/T)", {"T": (280, 400)}),
    "capacitor": ("12 - 12*exp(-4e5*t)", {"t": (1e-7, 1e-5)}),
    "free_fall": ("v*t + 4.905*t**2", {"v": (0, 30), "t": (0.1, 6)}),
    "lorentz": ("1/sqrt(1 - 1.1e-17*v**2)", {"v": (1e7, 2.8e8)}),
    "thin_lens": ("u*v/(u + v)", {"u": (0.05, 2), "v": (0.05, 2)}),
}
TUNING = {
    "quintic": ("x**5 - 2*x**3 + x", {"x": (-1, 1)}),
    "waves": ("x*cos(x) + sin(x**3)", {"x": (-1, 1)}),
    "logarithm": ("log(x**2 + x) + x", {"x": (0.1, 2)}),
    "damped": ("exp(-x)*sin(3*x)", {"x": (0, 3)}),
    "mixed": ("x*y + cos(x)*y**2", {"x": (0, 2), "y": (0, 2)}),
    "sextic": ("x**6 - x**5 + 2*x**3 - x**2 + x", {"x": (-1, 1)}),
    "two_waves": ("y*cos(x**2) + sin(y)**2", {"x": (0, 2), "y": (0, 2)}),
    "roots": ("log(x + 2) + sqrt(x**2 + 1)", {"x": (0, 3)}),
    "bell": ("x*exp(-x**2) + y**3", {"x": (-2, 2), "y": (0, 1)}),
    "fraction": ("x/(y**2 + 1) + x**2*y", {"x": (0, 2), "y": (0, 2)}),
    "product": ("exp(x)*cos(y) + x**3", {"x": (0, 1), "y": (0, 2)}),
    "power_law": ("2.5*w**0.4/sqrt(c)", {"w": (1, 60), "c": (100, 1500)}),
}
GROUP = yaml.safe_load((ROOT / "configs/formula.yaml").read_text())["model"]["init_args"]["num_generations"]


def problems(suite, folder):
    """Yield each one's name, its true formula and its flags."""
    if suite == "nguyen":
        yield from ((str(number), known.formula, [f"--data.nguyen={number}"]) for number, known in NGUYEN.items())
        return
    for name, (formula, ranges) in {"laws": LAWS, "tuning": TUNING}[suite].items():
        rng = np.random.default_rng(0)
        table = pd.DataFrame({column: rng.uniform(*ends, 60) for column, ends in ranges.items()})
        table["value"] = sympy.lambdify(list(ranges), sympy.sympify(formula))(**table)
        table.to_csv(folder / f"{name}.csv", index=False)
        yield name, formula, (f"--data.path={folder / name}.csv", "--data.target=value")


def is_equal(found, truth):
    def exact(text):
        read = sympy.sympify(text)
        read = read.xreplace({number: sympy.Rational(f"{number:.9g}") for number in read.atoms(sympy.Float)})
        return read.xreplace({name: sympy.Symbol(name.name, positive=True) for name in read.free_symbols})

    difference = (exact(found) - exact(truth)).replace(sympy.log, lambda inner: sympy.log(sympy.factor(inner)))
    return sympy.simplify(sympy.expand_log(difference, force=True)) == 0 or sympy.simplify(difference) == 0


def is_proved(found, truth):
    """SymPy may never end on formulas that differ."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        proof = pool.apply_async(is_equal, (found, truth))
        proof.wait(30)
        return proof.ready() and proof.get()


def search(name, truth, *flags):
    line = "--config=formula.yaml", *flags, "--data.control=false"
    with trained(*line, env={"OMP_NUM_THREADS": "1"}) as (run, seconds, _):
        best = json.loads((run / "export/expressions.json").read_text())["expressions"][0]
        samples = report_of(run)["updates"] * GROUP
    lacks = 1 - (best["test_r2"] or -1)
    recovered = lacks < 1e-12 and is_proved(best["formula"], truth)  # the first spares SymPy a hopeless proof
    outcome = "recovered" if recovered else f"1 - R² = {lacks:.1e}"
    print(f"| {name} | {outcome} | {samples:,} | {seconds:.0f} s | {best['formula']} |", flush=True)
    return recovered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["nguyen", "laws", "tuning"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--no-control", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="searches that run at once")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[])
    arguments = parser.parse_args()
    limits = f"--trainer.max_steps={arguments.samples // GROUP}", "--trainer.max_time=null", *arguments.flags
    kinds = {"trained": (), "control": ("--model.lr=0",)}
    if arguments.no_control:
        del kinds["control"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        folder = Path(scratch)
        chosen = [one for one in problems(arguments.suite, folder) if one[0] in (arguments.names or [one[0]])]
        print("| Run | Outcome | Samples | Time | Formula |\n|---|---|---|---|---|")
        runs = {
            kind: [pool.submit(search, f"{kind}_{name}", truth, *data, *limits, *own) for name, truth, data in chosen]
            for kind, own in kinds.items()
        }
        for kind, futures in runs.items():
            print(f"{kind}: {sum(future.result() for future in futures)} of {len(futures)} recovered")


if __name__ == "__main__":
    main()
