"""How well fitted Q evaluation ranks CartPole policies, from the held-out tenth of a log.

python benchmarks/run.py fqe_ranks cartpole_random_v1.1.0.h5

The policies are IQL's own, from runs of several lengths and temperatures: those that it has to choose among.
"""

import sys
from itertools import product

from lightning.pytorch import Trainer, seed_everything
from scipy.stats import spearmanr

from litpolicy.datamodules import TransitionData
from litpolicy.lightning_modules import IQL

SETTINGS = {"plain": True, "hidden_dim": 64, "dropout": 0, "lr": 3e-3, "tau": 0.02, "policy_update_freq": 1}


def main(path):
    played, estimated, pairs = TransitionData(path, env_id="CartPole-v1", seed=0), TransitionData(path, seed=0), []
    for seed, (updates, temperature) in enumerate(product((50, 150, 400, 1000, 2500), (0.0, 0.3, 3.0))):
        seed_everything(seed, verbose=False)
        module = IQL(**SETTINGS, temperature=temperature)
        Trainer(max_steps=updates, limit_val_batches=0, barebones=True).fit(module, datamodule=played)
        true, estimate = (data.evaluate("val", module.policy().act, {}).metrics for data in (played, estimated))
        pairs.append((true["return"], estimate["estimated_return"]))
        print(
            f"{updates:5} updates, temperature {temperature}: return {pairs[-1][0]:5.1f}, estimate {pairs[-1][1]:5.1f}"
        )
    print(f"Spearman's rank correlation over {len(pairs)} policies: {spearmanr(pairs).statistic:.2f}")
    print(f"The best estimate's return: {max(pairs, key=lambda pair: pair[1])[0]:.1f}; the best: {max(pairs)[0]:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
