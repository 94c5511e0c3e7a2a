"""Turn observations of any Gymnasium space into flat rows of numbers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from litpolicy.errors import UsageError, require
from litpolicy.runtime.types import Array

if TYPE_CHECKING:
    import gymnasium

    Space = gymnasium.Space[Any]

Nested = Any  # arrays within dicts and tuples, as a space describes them
MAX_OBSERVATION = 4096
MAX_GRID = 1024


def refuse_images(shape: Sequence[int], dtype: object, source: str) -> None:
    """Refuse observations that are pictures, or too large. `shape` is that of one. A small grid is accepted."""
    size = math.prod(shape)
    require(
        len(shape) < 2 or (size <= MAX_GRID and dtype != np.uint8),
        f"{source} has images of shape {tuple(shape)} as observations. Observations must be vectors: encode the "
        "images first.",
    )
    require(
        size <= MAX_OBSERVATION, f"{source} has {size:,} numbers in an observation; the limit is {MAX_OBSERVATION}."
    )


def flatten(space: "Space", batch: Nested, source: str) -> Array:
    """Flatten a batch of observations to (rows, size). Dicts go by sorted key, and a Discrete becomes one-hot."""
    import gymnasium

    if isinstance(space, gymnasium.spaces.Dict):
        return np.concatenate([flatten(space[key], batch[key], source) for key in sorted(space.spaces)], 1)
    if isinstance(space, gymnasium.spaces.Tuple):
        return np.concatenate([flatten(part, batch[index], source) for index, part in enumerate(space.spaces)], 1)
    if isinstance(space, gymnasium.spaces.Discrete):
        refuse_images((int(space.n),), None, source)
        one_hot = np.reshape(batch, (-1, 1)) == space.start + np.arange(space.n)
        return np.asarray(one_hot, np.float32)
    if space.shape is None:
        raise UsageError(f"{source} has {type(space).__name__} observations, which are not numbers.")
    refuse_images(space.shape, space.dtype, source)
    return np.asarray(batch, np.float32).reshape(len(batch), -1)


def end_to_end(parts: Nested) -> Array:
    """Put the numbers of nested lists or tuples in one row. They may differ in length, as the parts of a mask do."""
    if isinstance(parts, list | tuple) or (isinstance(parts, np.ndarray) and parts.dtype == np.object_):
        return np.concatenate([end_to_end(part) for part in parts])
    return np.ravel(parts)


def batch_of_one(observation: Nested) -> Nested:
    """Add a leading dimension to each part of one observation."""
    if isinstance(observation, dict):
        return {key: batch_of_one(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(batch_of_one(part) for part in observation)
    return [observation]
