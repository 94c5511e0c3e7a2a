"""Seeds derived from the run's seed, so that no random state has to be stored or shared."""

import hashlib
import os


def run_seed() -> int:
    """Return the seed given to `seed_everything`, or 42."""
    return int(os.environ.get("PL_GLOBAL_SEED", "42"))


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1
