"""The limits that a container or a SLURM job puts on this process."""

from collections.abc import Iterator
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[int]:
    """Yield each limit on memory, in bytes."""
    for folder in _folders("memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            yield int(limit)


def cpu_quotas() -> Iterator[float]:
    """Yield each limit on CPU time, in cores."""
    for folder in _folders("cpu"):
        quota, _, period = _text(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _folders(controller: str) -> Iterator[Path]:
    """Yield this process's control group and each above it. SLURM sets a job's limits, above the step's."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT  # version 1 has a folder for each controller
        group = Path(path.lstrip("/"))
        yield from (root / folder for folder in (group, *group.parents))


def _text(file: Path) -> str:
    return file.read_text().strip() if file.is_file() else ""
