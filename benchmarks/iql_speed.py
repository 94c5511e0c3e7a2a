"""Seconds per IQL update: our real CLI beside TorchRL's bare loop, on networks and batches of the same size.

python benchmarks/iql_speed.py
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from harness import fit, measure

FEATURES, ACTIONS, HIDDEN, BATCH, UPDATES = 256, 9, 256, 512, 400  # a market has an odd number of actions


def market_table(rows, features, seed=0):
    """One row for each five-minute market, with random features and no asks."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, features)), columns=[f"f{i}" for i in range(features)])
    return table.assign(time=1_000_000_200 + 300 * np.arange(rows), outcome=rng.choice(["up", "down"], rows))


def torchrl_loop(compiled):
    import torch
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import MLP, ProbabilisticActor
    from torchrl.objectives import DiscreteIQLLoss, SoftUpdate

    def network(outputs, key):
        return TensorDictModule(MLP(FEATURES, outputs, 2, HIDDEN, torch.nn.ReLU), ["observation"], [key])

    actor = ProbabilisticActor(
        network(ACTIONS, "logits"), ["logits"], distribution_class=torch.distributions.Categorical
    )
    losses = DiscreteIQLLoss(
        actor,
        network(ACTIONS, "state_action_value"),
        network(1, "state_value"),
        action_space="categorical",
        loss_function="l2",
        temperature=3.0,
        expectile=0.7,
    )
    losses.make_value_estimator(gamma=0.99)
    targets = SoftUpdate(losses, tau=0.005)
    optimizer = torch.optim.AdamW(losses.parameters(), 3e-4, weight_decay=1e-4, fused=True)
    count, no = 20_000, torch.zeros(20_000, 1, dtype=torch.bool)
    after = {"observation": torch.randn(count, FEATURES), "reward": torch.randn(count, 1), "done": no, "terminated": no}
    data = {"observation": torch.randn(count, FEATURES), "action": torch.randint(ACTIONS, (count,)), "next": after}
    data = TensorDict(data, [count])

    def total(batch):
        parts = losses(batch)
        return parts["loss_actor"] + parts["loss_qvalue"] + parts["loss_value"]

    total, seconds = torch.compile(total) if compiled else total, []
    for _ in range(UPDATES):
        start = time.perf_counter()
        total(data[torch.randint(count, (BATCH,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[1:]))


def ours(table):
    report, _, _ = fit(
        *(
            "--config=iql.yaml",
            f"--data.path={table}",
            "--data.history_length=28",
            "--data.stakes=[0.002,0.005,0.01,0.02]",
        ),
        *("--model.dropout=0", "--model.policy_update_freq=1", f"--trainer.max_steps={UPDATES}"),
        *("--data.val_fraction=0", "--data.test_fraction=0", "--trainer.accelerator=cpu"),
    )
    assert (report["dataset"]["state_size"], len(report["dataset"]["action_distribution"])) == (FEATURES, ACTIONS)
    return report["seconds_per_update"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", choices=["eager", "compiled"], help="run only TorchRL's loop, in this process")
    arguments = parser.parse_args()
    if arguments.peer:
        return torchrl_loop(arguments.peer == "compiled")
    times = {"litpolicy": [], "TorchRL eager": [], "TorchRL compiled": []}
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "market.parquet"
        market_table(20_000, 8).to_parquet(table)  # (8 features + the outcome) x 28 + 4 account numbers = 256
        for _ in range(arguments.rounds):
            times["litpolicy"].append(ours(table))
            for mode in ("eager", "compiled"):
                times[f"TorchRL {mode}"].append(float(measure(__file__, "--peer", mode)[0].split()[-1]))
    for name, seconds in times.items():
        middle = statistics.median(seconds)
        spread, ratio = (
            f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}",
            middle / statistics.median(times["litpolicy"]),
        )
        print(f"{name:18} {middle * 1e3:5.1f} ms ({spread})  {ratio:.2f}x our time")
    return None


if __name__ == "__main__":
    main()
