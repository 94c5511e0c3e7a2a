import random
from types import SimpleNamespace

import pytest

from litpolicy.datamodules.loader import Loader, Shuffle


def batches(count, size, rank, processes, epoch=0, done=0):
    trainer = SimpleNamespace(global_rank=rank, world_size=processes)
    return list(Loader(count, lambda indices: indices.tolist(), size, trainer, Shuffle(7, lambda: (epoch, done))))


@pytest.mark.parametrize("seed", range(20))
def test_processes_share_out_the_batches_that_one_process_would_see(seed):
    rng = random.Random(seed)
    count, size, processes = rng.randint(1, 90), rng.randint(1, 8), rng.randint(2, 4)
    alone = batches(count, size * processes, 0, 1)
    shared = zip(*(batches(count, size, rank, processes) for rank in range(processes)), strict=True)
    assert [[index for part in parts for index in part] for parts in shared] == alone
    assert sorted(index for batch in alone for index in batch) == list(range(count))


def test_each_epoch_has_its_own_order_and_resumes_within_it():
    assert batches(50, 5, 0, 1, epoch=1) != batches(50, 5, 0, 1)
    assert batches(50, 5, 0, 1, epoch=1, done=4) == batches(50, 5, 0, 1, epoch=1)[4:]
