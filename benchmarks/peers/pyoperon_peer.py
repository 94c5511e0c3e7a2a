"""Search FOLDER/table.csv with pyoperon for some seconds, and predict FOLDER/beyond.csv, in its own environment.

It gets formula.yaml's operators. It computes in fp32 and draws its constants near 1, so each column is divided by its
typical size. It chooses from its front by description length, for which it is told the true size of the noise.
The rest of its front predicts too, in further columns.
"""

import sys
from pathlib import Path

import pandas as pd

ROUNDING = 1e-6  # of fp32


def main(folder, seconds, noise):
    from pyoperon.sklearn import SymbolicRegressor

    table, beyond = (pd.read_csv(Path(folder, name)) for name in ("table.csv", "beyond.csv"))
    sizes = table.abs().median()
    inputs, target = (table / sizes)[beyond.columns].to_numpy("f4"), (table / sizes)["y"].to_numpy("f4")
    search = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,pow,square,sqrt,exp,log,sin,cos,constant,variable",
        objectives=["r2", "length"],
        optimizer_iterations=10,
        max_length=30,
        generations=10**6,
        max_evaluations=10**12,
        max_time=int(seconds),
        uncertainty=[max(float(noise), ROUNDING) * float((target**2).mean()) ** 0.5],
        random_state=0,
    ).fit(inputs, target)
    points = (beyond / sizes[beyond.columns]).to_numpy("f4")
    front = {number: search.evaluate_model(one["tree"], points) for number, one in enumerate(search.pareto_front_)}
    predicted = pd.DataFrame({"prediction": search.predict(points), **front}).astype(float) * sizes["y"]
    predicted.to_csv(Path(folder, "predicted.csv"), index=False)
    print(search.get_model_string(search.model_, 3, list(beyond.columns)))


if __name__ == "__main__":
    main(*sys.argv[1:])
