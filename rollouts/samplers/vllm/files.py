"""Write a snapshot as files that vLLM reads, in the folder that it shares with us."""

import copy
import fcntl
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from litpolicy.errors import RunError, brief
from litpolicy.lm.hub.multimodal import lacks_its_towers
from litpolicy.lm.hub.source import loading, quiet_bars
from litpolicy.lm.memory.estimate import empty_model
from litpolicy.lm.model import LanguageModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PEFT_PREFIX = "base_model.model."
LOCK_FILE = "in-use"


class WeightFiles:
    """Gives each snapshot a new folder, whose name no server learns before it is complete.

    Making one changes torch's defaults for a moment, so no other thread may be computing then.
    """

    def __init__(self, lm: LanguageModel, folder: Path) -> None:
        from transformers import AutoModelForImageTextToText, GenerationConfig

        self._lm = lm
        self._folder = folder
        self._latest: Path | None = None
        self._lock: IO[bytes] | None = None
        source = lm.source
        self._skeleton = text = empty_model(source, None)
        self._buffers = [name for name, _ in text.named_buffers() if name in text.state_dict()]
        self._prefixes = ("", "")  # of the decoder's names in our network, and in the server's model
        if lacks_its_towers(text, source.config):
            with loading(source.base), torch.device("meta"):
                self._skeleton = AutoModelForImageTextToText.from_config(copy.deepcopy(source.config))
            self._prefixes = _decoder_prefix(text, text), _decoder_prefix(self._skeleton, text)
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
            self._skeleton.save_pretrained(folder, state_dict={self._renamed(name): state[name] for name in state})

    def _write_adapter(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        state = {}
        for name, tensor in tensors.items():
            stored = name.removeprefix(PEFT_PREFIX).replace(".default.", ".").removesuffix(".default")
            state[PEFT_PREFIX + self._renamed(stored)] = tensor.cpu().contiguous()
        save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
        network: Any = self._lm.network
        network.peft_config["default"].save_pretrained(str(folder))

    def _renamed(self, name: str) -> str:
        ours, theirs = self._prefixes
        return theirs + name.removeprefix(ours) if name.startswith(ours) else name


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


def _decoder_prefix(model: "PreTrainedModel", text: "PreTrainedModel") -> str:
    return next(f"{name}." for name, module in model.named_modules() if type(module) is type(text.base_model))
