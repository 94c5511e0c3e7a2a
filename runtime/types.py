"""Names for types that many modules pass around."""

from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Json = dict[str, Any]  # an object of plain values, such as a row, a config or a report
Checkpoint = dict[str, Any]  # tensors and plain values, as Lightning stores them
Messages = list[Json]
Metrics = dict[str, float]
Mode = Literal["min", "max"]  # whether a lower or a higher value of a metric is better
