"""What a process in the sandbox may use. Each limit also holds for root, whom `RLIMIT_NPROC` would not bind."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple


class Limits(NamedTuple):
    """The limits on one answer. Its tests have as much processor time and memory again."""

    cpu_seconds: int = 10  # processor time, so that a busy machine changes no score
    clock_seconds: int = 30
    memory_bytes: int = 1 << 30
    disk_bytes: int = 16 << 20  # of all files and of what is printed, together
    files: int = 1000


# The kernel's name for each machine's calling convention, and below it each refused call's number on these machines.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_REFUSED = {
    # More processes, threads and namespaces
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    # Memory that `RLIMIT_AS` does not count
    "socket": (41, 198),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    # The user's keyring, and other processes
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_FIRST_X32_CALL = 0x40000000
_OPEN_FILES = 64


def hide_memory() -> None:
    """Keep other processes from this one's memory and open files, and keep it and its children from dumping core."""
    _prctl(_PR_SET_DUMPABLE, 0)


def confine(limits: Limits) -> None:
    """Apply the limits to this process, for good."""
    import resource

    for kind, most in (
        (resource.RLIMIT_CPU, limits.cpu_seconds),
        (resource.RLIMIT_AS, limits.memory_bytes),
        (resource.RLIMIT_FSIZE, limits.disk_bytes),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    steps = _seccomp_filter(os.uname().machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _seccomp_filter(machine: str) -> list[tuple[int, int, int, int]]:
    """Write the filter in classic BPF. A step is an operation, the steps to skip if true and if false, and a value."""
    column = list(MACHINES).index(machine)
    refuse = (_RETURN, 0, 0, _REFUSE)
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, MACHINES[machine]), refuse]
    steps += [(_LOAD, 0, 0, 0), (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            steps += [(_JUMP_IF_EQUAL, 0, 1, number), refuse]
    return [*steps, (_RETURN, 0, 0, _ALLOW)]


def _prctl(option: int, value: int, address: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, address, 0, 0))):
        raise OSError(ctypes.get_errno(), f"The kernel refused prctl({option})")
