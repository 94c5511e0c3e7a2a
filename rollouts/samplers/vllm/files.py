"""Write a snapshot as files that vLLM reads, in the folder that it shares with us."""

import fcntl
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from litpolicy.errors import RunError, brief
from litpolicy.lm.hub.loading import adapter_tensors
from litpolicy.lm.hub.source import quiet_bars
from litpolicy.lm.memory.estimate import empty_model
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.pictures.towers import towers, within

LOCK_FILE = "in-use"


class WeightFiles:
    """Gives each snapshot a new folder, whose name no server learns before it is complete.

    Making one changes torch's defaults for a moment, so no other thread may be computing then.
    """

    def __init__(self, lm: LanguageModel, folder: Path) -> None:
        from transformers import GenerationConfig

        self._lm = lm
        self._folder = folder
        self._latest: Path | None = None
        self._lock: IO[bytes] | None = None
        self._skeleton = empty_model(lm.source, None)
        stored = self._skeleton.state_dict()
        self._buffers = [name for name, _ in self._skeleton.named_buffers() if name in stored]
        self._frozen_layers = _frozen_adapter_layers(lm)
        self._skeleton.generation_config = GenerationConfig()  # transformers refuses to save some that it loads

    def write(self, tensors: Mapping[str, Tensor], update: int) -> Path:
        """Write the trained weights. The files before these stay, since a server may still be using them."""
        for old in self._folder.glob("*/"):
            if old != self._latest:
                shutil.rmtree(old, ignore_errors=True)
        folder = self._folder / f"{update}-{uuid.uuid4().hex[:8]}"
        try:
            folder.mkdir(parents=True)
            self._lock = self._lock or _locked(self._folder / LOCK_FILE)
            if self._lm.settings.lora is None:
                self._write_model(tensors, folder)
            else:
                self._write_adapter(tensors, folder)
            for file in folder.iterdir():  # safetensors makes its files private, and a server may be another user
                file.chmod(folder.stat().st_mode & 0o666)
        except (OSError, SafetensorError) as error:
            raise RunError(f"The weights for vLLM cannot be written to {self._folder}: {brief(error)}") from error
        self._latest = folder
        return folder

    def delete(self) -> None:
        """Delete the folder, if this has written to it."""
        if self._lock is not None:
            self._lock.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._latest = self._lock = None

    def _write_model(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        """Have transformers undo its own renaming and fusing. A server keeps the frozen towers that it has."""
        state = {name: self._lm.network.get_buffer(name).cpu() for name in self._buffers}
        for name, tensor in tensors.items():
            is_rounded = tensor.ndim > 1 and not self._lm.computes_in_fp32  # as autocast does; it halves the files
            state[name] = tensor.to("cpu", torch.bfloat16 if is_rounded else tensor.dtype)
        with quiet_bars():
            self._skeleton.save_pretrained(folder, state_dict=state)

    def _write_adapter(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        state = dict(self._frozen_layers)
        for name, tensor in tensors.items():
            state[name.replace(".default.", ".").removesuffix(".default")] = tensor.cpu().contiguous()
        save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
        network: Any = self._lm.network
        network.peft_config["default"].save_pretrained(str(folder))


def _frozen_adapter_layers(lm: LanguageModel) -> dict[str, Tensor]:
    """Read the layers that a continued adapter has in towers that are not trained. No snapshot holds them."""
    if lm.source.adapter is None or lm.settings.lora is None:
        return {}
    trained = [name for name, weight in lm.network.named_parameters() if weight.requires_grad]
    frozen = [tower for tower in towers(lm.network) if not within([tower], trained)]
    stored = adapter_tensors(lm.source) if frozen else {}
    return {name: stored[name].clone() for name in within(frozen, stored)}


def is_abandoned(folder: Path) -> bool:
    """Whether a shared folder is there, and the process that wrote to it is gone."""
    try:
        if not (folder / LOCK_FILE).is_file():
            return False
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _locked(path: Path) -> IO[bytes]:
    file = path.open("ab")
    with suppress(OSError):  # on a file system without locks, no folder counts as abandoned
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file
