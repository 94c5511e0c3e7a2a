"""What the benchmarks share: the workloads, and ways to run and time a process."""
