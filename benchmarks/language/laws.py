"""Noisy laws of physics: what formula.yaml recovers, beside its untrained control and pyoperon.

python benchmarks/run.py laws tuning|kept [NAME ...] [--noise 0.01] [--seconds 600] [--searches NAME ...]

Choose settings on `tuning` alone, and run `kept` last. A table has 500 rows, and each target is off by Gaussian noise
of that share of itself. A law is recovered if the formula's R² is above 0.999 against the noise-free truth, on points
that all lie outside the table's ranges. Each search has one thread. The control has a learning rate of 0.
"""

import argparse
import json
import os
import tempfile
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import sympy

from harness.processes import ROOT, measure, report_of, trained
from peers.environments import python_of

ROWS = 500
MARGIN = 0.15  # of each range, at both ends, which the table leaves out
RECOVERED = 0.999
# Each has its formula, and the widest range of each column. A column that the formula lacks is idle.
TUNING = {
    "coulomb": ("8.988e9*q1*q2/r**2", {"q1": (1e-9, 9e-9), "q2": (1e-9, 9e-9), "r": (0.02, 0.2)}),
    "poiseuille": ("0.3927*p*r**4/(mu*l)", {"p": (1e3, 9e3), "r": (1e-3, 3e-3), "mu": (1e-3, 5e-3), "l": (1, 5)}),
    "escape_speed": ("sqrt(1.335e-10*M/r)", {"M": (1e23, 9e24), "r": (1e6, 9e6), "m": (1, 9)}),
    "bernoulli": ("p + rho*v**2/2 + 9.81*rho*h", {"p": (1e4, 9e4), "rho": (700, 1400), "v": (1, 12), "h": (1, 9)}),
    "parallel_resistors": ("R1*R2/(R1 + R2)", {"R1": (100, 900), "R2": (100, 900), "T": (280, 320)}),
    "barometric": ("p*exp(-0.0342*h/T)", {"p": (8e4, 1.1e5), "h": (100, 2e4), "T": (200, 320)}),
    "range": ("v**2*sin(2*a)/g", {"v": (5, 50), "a": (0.1, 1.4), "g": (2, 20)}),
    "doppler": ("f*(343 + u)/(343 - v)", {"f": (200, 900), "u": (0, 150), "v": (0, 200)}),
    "relativistic_mass": ("m/sqrt(1 - v**2/9e16)", {"m": (1e-27, 9e-27), "v": (1e7, 2.7e8)}),
    "impedance": ("sqrt(R**2 + (w*L)**2)", {"R": (10, 200), "w": (100, 2000), "L": (0.01, 0.2)}),
    "charging": ("V*(1 - exp(-t/(R*c)))", {"V": (1, 12), "t": (1e-4, 5e-3), "R": (500, 3000), "c": (5e-7, 3e-6)}),
    "centre_of_mass": ("(m1*x1 + m2*x2)/(m1 + m2)", {"m1": (1, 9), "m2": (1, 9), "x1": (-5, 5), "x2": (-5, 5)}),
    "isothermal_work": ("8.314*n*T*log(b/a)", {"n": (1, 5), "T": (200, 600), "a": (1e-3, 5e-3), "b": (2e-3, 2e-2)}),
    "lorentz_force": ("q*(F + v*B*sin(a))", {"q": (1e-9, 9e-9), "F": (1, 9), "v": (1, 9), "B": (0.5, 3), "a": (0, 3)}),
    "fermi_dirac": ("1/(exp(11604*(e - mu)/T) + 1)", {"e": (0, 0.2), "mu": (0.05, 0.15), "T": (200, 900)}),
    "radiated_heat": ("5.67e-8*A*(T**4 - U**4)", {"A": (0.1, 2), "T": (400, 900), "U": (200, 700), "m": (1, 9)}),
}
KEPT = {
    "larmor": ("2.22e-16*q**2*a**2", {"q": (1e-19, 9e-19), "a": (1e14, 9e14), "m": (1e-30, 9e-30)}),
    "string": ("sqrt(F/mu)/(2*l)", {"F": (20, 200), "mu": (1e-3, 9e-3), "l": (0.3, 1.5)}),
    "cantilever": ("4*F*l**3/(Y*b*h**3)", {"F": (10, 90), "l": (1, 3), "Y": (7e10, 2e11), "b": (1, 3), "h": (1, 2)}),
    "spring_energy": ("m*v**2/2 + k*x**2/2", {"m": (0.5, 5), "v": (-4, 4), "k": (50, 400), "x": (-0.5, 0.5)}),
    "van_der_waals": ("8.314*T/(V - 4.3e-5) - 0.364/V**2", {"T": (300, 600), "V": (8e-5, 6e-4)}),
    "attenuation": ("J*exp(-k*rho*d)", {"J": (1e3, 9e3), "k": (0.02, 0.2), "rho": (1, 8), "d": (0.2, 4), "A": (1, 9)}),
    "malus": ("J*cos(a - b)**2", {"J": (1, 9), "a": (0, 3), "b": (0, 1.5)}),
    "added_speeds": ("(u + v)/(1 + u*v/9e16)", {"u": (1e7, 2.9e8), "v": (1e7, 2.9e8)}),
    "compton": ("w + 2.426e-12*(1 - cos(a))", {"w": (1e-12, 9e-12), "a": (0, 3.1), "T": (280, 320)}),
    "cosines": ("sqrt(a**2 + b**2 - 2*a*b*cos(c))", {"a": (1, 9), "b": (1, 9), "c": (0.3, 3)}),
    "damped_swing": ("A*exp(-k*t)*cos(w*t)", {"A": (1, 5), "k": (0.1, 1), "t": (0, 2), "w": (1, 4)}),
    "lensmaker": ("1/((n - 1)*(1/a + 1/b))", {"n": (1.3, 2), "a": (0.1, 0.9), "b": (0.1, 0.9)}),
    "rocket": ("u*log(M/m) - 9.81*t", {"u": (2e3, 4.5e3), "M": (2e4, 9e4), "m": (2e3, 1.5e4), "t": (20, 300)}),
    "incline": ("m*g*(sin(a) - mu*cos(a))", {"m": (1, 9), "g": (2, 20), "a": (0.1, 1.4), "mu": (0.1, 0.9)}),
    "planck": ("1.474e-50*f**3/(exp(4.8e-11*f/T) - 1)", {"f": (5e13, 6e14), "T": (2000, 7000)}),
    "ring_field": ("6.283e-7*J*r**2/(r**2 + z**2)**1.5", {"J": (1, 9), "r": (0.05, 0.3), "z": (0, 0.3)}),
}


def tables(name, formula, ranges, noise):
    """The table to search, and noise-free points of which each lies outside it in some column that counts."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    truth = sympy.sympify(formula, {column: sympy.Symbol(column) for column in ranges})
    counts = [sympy.Symbol(column) in truth.free_symbols for column in ranges]
    inside = rng.uniform(MARGIN, 1 - MARGIN, (ROWS, len(ranges)))
    anywhere = rng.uniform(0, 1, (4 * ROWS, len(ranges)))
    outside = anywhere[(np.abs(anywhere[:, counts] - 0.5) > 0.5 - MARGIN).any(1)]
    low, high = np.array(list(ranges.values())).T
    table, beyond = (pd.DataFrame(low + shares * (high - low), columns=list(ranges)) for shares in (inside, outside))
    for points in (table, beyond):
        points["y"] = sympy.lambdify(list(ranges), truth)(*points.to_numpy().T)
    table["y"] *= 1 + noise * rng.normal(size=ROWS)
    return table, beyond


def by_litpolicy(flags, folder, seconds, noise):
    limits = f"--trainer.max_time={{seconds: {seconds}}}", "--data.control=false", *flags
    line = "--config=formula.yaml", f"--data.path={folder / 'table.csv'}", *limits
    with trained(*line, env={"OMP_NUM_THREADS": "1"}) as (run, _, _):
        files = f"--data.path={folder / 'beyond.csv'}", f"--output={folder / 'predicted.csv'}"
        measure(ROOT / "cli.py", "predict", f"--config={run / 'config.yaml'}", *files, env={"OMP_NUM_THREADS": "1"})
        best = json.loads((run / "export/expressions.json").read_text())["expressions"][0]
        return best["formula"], report_of(run)["training_time_seconds"]


def by_pyoperon(folder, seconds, noise):
    script = ROOT / "benchmarks/peers/pyoperon_peer.py"
    return measure(script, folder, seconds, noise, python=python_of("pyoperon"))[0].splitlines()[-1], seconds


SEARCHES = {
    "trained": partial(by_litpolicy, ()),
    "control": partial(by_litpolicy, ("--model.lr=0",)),
    "pyoperon": by_pyoperon,
    "unmutated": partial(by_litpolicy, ("--data.mutations=0",)),
}


def outcome_of(search, name, law, noise, seconds):
    """Whether the search's formula is recovered: yes, no, or "on its front" if pyoperon had it and chose another."""
    table, beyond = tables(name, *law, noise)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table.to_csv(folder / "table.csv", index=False)
        beyond.drop(columns="y").to_csv(folder / "beyond.csv", index=False)
        formula, taken = SEARCHES[search](folder, seconds, noise)
        predicted = pd.read_csv(folder / "predicted.csv").drop(columns="row", errors="ignore")
    r2 = 1 - (predicted.sub(beyond["y"], axis=0) / beyond["y"].std(ddof=0)).pow(2).mean(skipna=False)
    outcome = "yes" if r2["prediction"] > RECOVERED else "on its front" if r2.max() > RECOVERED else "no"
    print(f"| {search} | {name} | {outcome} | {r2['prediction']:.5f} | {taken:.0f} s | {formula[:120]} |", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=["tuning", "kept"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=["trained", "control", "pyoperon"])
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="searches that run at once")
    arguments = parser.parse_args()
    laws = TUNING if arguments.half == "tuning" else KEPT
    if not set(arguments.names) <= set(laws):
        parser.error(f"the laws of {arguments.half} are: {', '.join(laws)}")
    if "pyoperon" in arguments.searches:
        python_of("pyoperon")  # installed once, before the threads need it
    print("| Search | Law | Recovered | R² outside | Time | Formula |\n|---|---|---|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        settings = arguments.noise, arguments.seconds
        runs = {
            search: [pool.submit(outcome_of, search, name, laws[name], *settings) for name in arguments.names or laws]
            for search in arguments.searches
        }
        for search, futures in runs.items():
            outcomes = Counter(future.result() for future in futures)
            print(f"{search}, of {len(futures)} laws: {dict(outcomes)}")


if __name__ == "__main__":
    main()
