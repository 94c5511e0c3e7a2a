"""Compiled decoding steps: C for a CPU, and Triton kernels for a GPU."""
