"""The Nguyen problems that formula.yaml recovers, beside the same search without training.

python benchmarks/run.py formulas [NUMBER ...] [--samples 50000] [--no-control] [--flags ...]

A formula is recovered if SymPy proves it equal to the true one, once constants are rounded to nine digits. Each search
has one thread.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import sympy
import yaml

from litpolicy.tasks.symbolic.problems import NGUYEN

from harness.processes import ROOT, report_of, trained

GROUP = yaml.safe_load((ROOT / "configs/formula.yaml").read_text())["model"]["init_args"]["num_generations"]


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


def search(kind, number, *flags):
    line = "--config=formula.yaml", f"--data.nguyen={number}", *flags, "--data.control=false"
    with trained(*line, env={"OMP_NUM_THREADS": "1"}) as (run, seconds, _):
        best = json.loads((run / "export/expressions.json").read_text())["expressions"][0]
        samples = report_of(run)["updates"] * GROUP
    lacks = 1 - (best["test_r2"] or -1)
    recovered = lacks < 1e-12 and is_proved(best["formula"], NGUYEN[number].formula)
    outcome = "recovered" if recovered else f"1 - R² = {lacks:.1e}"
    print(f"| {kind} {number} | {outcome} | {samples:,} | {seconds:.0f} s | {best['formula']} |", flush=True)
    return recovered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=list(NGUYEN))
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--no-control", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="searches that run at once")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[])
    arguments = parser.parse_args()
    limits = f"--trainer.max_steps={arguments.samples // GROUP}", "--trainer.max_time=null", *arguments.flags
    kinds = {"trained": (), "control": ("--model.lr=0",)}
    if arguments.no_control:
        del kinds["control"]
    print("| Run | Outcome | Samples | Time | Formula |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            kind: [pool.submit(search, kind, number, *limits, *own) for number in arguments.numbers]
            for kind, own in kinds.items()
        }
        for kind, futures in runs.items():
            print(f"{kind}: {sum(future.result() for future in futures)} of {len(futures)} recovered")


if __name__ == "__main__":
    main()
