"""Search FOLDER/table.csv with pyoperon for some seconds, and predict FOLDER/beyond.csv, in its own environment.

It gets formula.yaml's operators. It computes in fp32 and draws its constants near 1, so each column is divided by its
typical size. It chooses from its front by description length, for which it is told a forest's estimate of the noise.
"""

import sys
from pathlib import Path

import pandas as pd


def main(folder, seconds):
    from pyoperon.sklearn import SymbolicRegressor
    from sklearn.ensemble import ExtraTreesRegressor

    table, beyond = (pd.read_csv(Path(folder, name)) for name in ("table.csv", "beyond.csv"))
    sizes = table.abs().median()
    inputs, target = (table / sizes)[beyond.columns].to_numpy("f4"), (table / sizes)["y"].to_numpy("f4")
    forest = ExtraTreesRegressor(bootstrap=True, oob_score=True, random_state=0).fit(inputs, target)
    search = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,pow,square,sqrt,exp,log,sin,cos,constant,variable",
        objectives=["r2", "length"],
        optimizer_iterations=10,
        max_length=30,
        generations=10**6,
        max_evaluations=10**12,
        max_time=int(seconds),
        uncertainty=[float((target - forest.oob_prediction_).std())],
        random_state=0,
    ).fit(inputs, target)
    predicted = search.predict((beyond / sizes[beyond.columns]).to_numpy("f4")).astype(float) * sizes["y"]
    pd.DataFrame({"prediction": predicted}).to_csv(Path(folder, "predicted.csv"), index=False)
    print(search.get_model_string(search.model_, 3, list(beyond.columns)))


if __name__ == "__main__":
    main(*sys.argv[1:])
