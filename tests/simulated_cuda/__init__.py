"""Two CUDA devices for a CPU-only torch: real numbers, under CUDA's rules on placement and graphs, and NCCL's.

It is blind to Triton (FlexAttention is a dense stand-in), kernels' rounding, streams, speed and the allocator's waste.
Start a program on it with `python tests/simulated_cuda/run.py COMMAND`.
"""
