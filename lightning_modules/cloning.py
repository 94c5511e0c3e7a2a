"""Behaviour cloning: the baseline that shows what copying the log is worth."""

import torch

from ..datamodules.offline import OfflineData
from .iql_networks import MLPs, Scaler

MAX_UPDATES = 1000
EPOCHS = 5
BATCH = 512


def clone_behaviour(data: OfflineData, scaler: Scaler, sizes: list[int], seed: int) -> MLPs:
    """Fit a network to the training split's actions by maximum likelihood."""
    count = data.size("train")
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = MLPs(1, sizes).to(data.device)
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
        for _ in range(min(MAX_UPDATES, max(50, EPOCHS * count // BATCH))):
            batch = data.fetch("train", torch.randint(count, (BATCH,)))
            torch.nn.functional.cross_entropy(network(scaler(batch.observation))[0], batch.action).backward()
            optimizer.step()
            optimizer.zero_grad()
    return network
