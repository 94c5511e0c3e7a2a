"""Behaviour cloning: the baseline that shows what copying the log is worth."""

import torch

from litpolicy.datamodules.offline import OfflineData
from litpolicy.runtime.messages import progress

from .networks import Actor, Scaler

EPOCH_LIMIT = 200  # updates that count as an epoch of a large log
BATCH = 512


def clone_behaviour(data: OfflineData, scaler: Scaler, sizes: list[int], seed: int) -> Actor:
    """Fit a network to the training split's actions by maximum likelihood."""
    count = data.size("train")
    spaces = data.spaces()
    updates = max(50, data.cloning_epochs * min(EPOCH_LIMIT, count // BATCH))
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Actor(sizes, spaces).to(data.device)
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
        for _ in progress(range(updates), "Behaviour cloning", "update"):
            batch = data.fetch("train", torch.randint(count, (BATCH,)))
            log_prob, _ = network.log_prob(scaler(batch.observation), spaces.unit(batch.action), batch.mask)
            torch.autograd.backward(-log_prob.mean())
            optimizer.step()
            optimizer.zero_grad()
    return network
