"""The simulated device's state and its counters, which tests read. Importing this does not start the simulation."""

import weakref
from dataclasses import dataclass, field


@dataclass
class State:
    installed: bool = False
    device: int = 0  # the one that this process owns
    memory: float = 80e9  # its size
    taken_by_others: float = 0
    waits_are_errors: bool = False
    recording: object = None  # the graph that is being captured

    waits: int = 0
    captures: int = 0
    replays: int = 0
    streams: int = 0
    bytes_to_host: int = 0
    allocated: int = 0
    peak: int = 0
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # those that are alive


STATE = State()
