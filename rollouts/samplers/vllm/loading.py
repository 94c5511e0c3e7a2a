"""The calls that put weights on a server, tell whether they are still there, and remove them."""

import hashlib
import uuid
from pathlib import Path

from litpolicy.errors import brief
from litpolicy.runtime.machine.connection import Connection, ServerError, StatusError, UnsuitableError, reading

from .files import is_abandoned
from .requirements import ServerFacts

MARK = "litpolicy-"
UNMARKED = "default"  # vLLM's version of the weights that it starts with


class WeightLoader:
    """Loads each set of weights under a label that was never used before, so that no cached key outlives them.

    All the labels of a run start alike, so it knows its own after it has been killed and resumed.

    Args:
        folder: The run's shared folder.
    """

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection = connection
        self._folder = folder
        self._prefix = f"{MARK}{hashlib.sha256(bytes(folder)).hexdigest()[:12]}-"

    async def require_free(self) -> None:
        """Refuse a server whose own weights another run has replaced."""
        label, folder = await self._version()
        if label.startswith(MARK) and not self._may_replace(folder):
            raise UnsuitableError(
                f"holds the weights of another run, {brief(folder.parent, 100)}. If that has ended, restart the server"
            )

    def _may_replace(self, folder: Path) -> bool:
        """Whether this can do away with all the weights that came through a folder."""
        return False

    async def load(self, files: Path) -> str:
        """Load weights, and return their label."""
        label = self._prefix + uuid.uuid4().hex[:12]
        await self._load(files, label)
        return label

    async def _load(self, files: Path, label: str) -> None:
        raise NotImplementedError

    def model_name(self, facts: ServerFacts, label: str) -> str:
        """Return what a request calls the weights with this label."""
        raise NotImplementedError

    async def holds(self, label: str) -> bool:
        """Whether the server still has the weights with this label."""
        raise NotImplementedError

    async def confirm(self, label: str) -> None:
        """Raise unless a reply that has just come was written with these weights."""

    async def remove(self, facts: ServerFacts) -> None:
        """Leave the server as it was started."""
        raise NotImplementedError

    async def _version(self) -> tuple[str, Path]:
        """Return the label of the server's own weights, and the folder of the run that they are from."""
        reply = await self._connection.get("/weight_info")
        with reading("/weight_info"):
            label, _, folder = str(reply["weight_version"]).partition(" ")
        return label, Path(folder)

    async def _read_files(self, path: str, body: dict[str, object]) -> None:
        try:
            await self._connection.post(path, body)
        except StatusError as error:
            raise ServerError(f"{error}. It must see the run's folder, at the same path") from None


class AdapterLoader(WeightLoader):
    """Adds an adapter beside the server's weights. A restarted server does not know its name, and so cannot answer."""

    async def _load(self, files: Path, label: str) -> None:
        await self._read_files("/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(files)})
        await self._unload(keep=label)

    def model_name(self, facts: ServerFacts, label: str) -> str:
        """Return the adapter's name."""
        return label

    async def holds(self, label: str) -> bool:
        """Whether the server lists the adapter."""
        return label in await self._adapters()

    async def remove(self, facts: ServerFacts) -> None:
        """Unload this run's adapters."""
        await self._unload()

    async def _unload(self, keep: str | None = None) -> None:
        for name in await self._adapters():
            if name != keep:
                await self._connection.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def _adapters(self) -> list[str]:
        reply = await self._connection.get("/v1/models")
        with reading("/v1/models"):
            return [card["id"] for card in reply["data"] if card["id"].startswith(self._prefix)]


class ModelLoader(WeightLoader):
    """Replaces all the server's weights. Their label is its version of them, which a restart resets.

    Args:
        base_files: Our copy of the starting weights.
    """

    def __init__(self, connection: Connection, folder: Path, base_files: Path) -> None:
        super().__init__(connection, folder)
        self._base_files = base_files

    def _may_replace(self, folder: Path) -> bool:
        return folder == self._folder or is_abandoned(folder)

    async def _load(self, files: Path, label: str) -> None:
        await self._set_version(f"{label} {self._folder}")  # first, so the old label never means other weights
        await self._reload(str(files))

    def model_name(self, facts: ServerFacts, label: str) -> str:
        """Return the server's own name for its model."""
        return facts.names[0]

    async def holds(self, label: str) -> bool:
        """Whether the server's version is the label."""
        return await self._version() == (label, self._folder)

    async def confirm(self, label: str) -> None:
        """Raise if the server has been restarted. It would have answered all the same, with its starting weights."""
        if not await self.holds(label):
            raise ServerError("has lost our weights")

    async def remove(self, facts: ServerFacts) -> None:
        """Have the server load its own files again. A revision on the Hub cannot be named, so our copy stands in."""
        if (await self._version())[0].startswith(self._prefix):
            await self._set_version(f"{self._prefix} {self._folder}")
            await self._reload(str(self._base_files) if facts.has_revision else facts.files)
            await self._set_version(UNMARKED)

    async def _set_version(self, version: str) -> None:
        await self._connection.post("/update_weight_version", {"new_version": version})

    async def _reload(self, files: str) -> None:
        """Load a model. If that fails the server stays paused, since it would crash on half a model."""
        await self._connection.post("/pause?mode=keep&clear_cache=true")
        await self._read_files("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": files}})
        await self._connection.post("/reset_prefix_cache")
        await self._connection.post("/resume")
