"""NCCL's manners on top of gloo. Where gloo would report a lost peer, NCCL waits for half an hour."""

import time

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 1800


def finish(result):
    """Wait for a collective, while its tensors are still labelled as the CPU's."""
    for work in result if isinstance(result, tuple) else [result]:
        if isinstance(work, torch.ScriptObject):
            try:
                dist.distributed_c10d.Work.unbox(work).wait()
            except RuntimeError:
                time.sleep(TIMEOUT_SECONDS)
                raise


def install():
    start, destroy, all_reduce = dist.init_process_group, dist.destroy_process_group, dist.all_reduce

    def start_gloo(backend, **options):
        start("gloo", **{**options, "device_id": None})

    def destroy_together(*args, **kwargs):
        """It blocks for as long as a peer is in a collective."""
        store = dist.distributed_c10d._get_default_store()
        store.set(f"destroying/{dist.get_rank()}", "")
        if dist.get_rank() == 0:  # whose process holds the store
            store.wait([f"destroying/{rank}" for rank in range(dist.get_world_size())])
        destroy(*args, **kwargs)

    def all_reduce_with_mean(tensor, op=dist.ReduceOp.SUM, *args, **kwargs):
        if op != dist.ReduceOp.AVG:
            return all_reduce(tensor, op, *args, **kwargs)
        all_reduce(tensor, dist.ReduceOp.SUM, *args, **kwargs)
        tensor.copy_(tensor / dist.get_world_size())
        return None

    dist.init_process_group = start_gloo
    dist.destroy_process_group = destroy_together
    dist.all_reduce = all_reduce_with_mean
    dist.barrier = lambda *args, **kwargs: all_reduce(torch.zeros(1, device="cuda"))
    dist.get_backend = lambda *args, **kwargs: "nccl"
    dist.distributed_c10d._get_object_coll_device = lambda *args, **kwargs: "cuda"
    torch._C._nccl_version = lambda: 2 << 32
    torch._C._nccl_version_suffix = lambda: b""
    # DDP would copy a step's arguments on a stream of its own.
    torch.nn.parallel.distributed._recursive_to = dist.utils._recursive_to = lambda inputs, *args: [inputs]
