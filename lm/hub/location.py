"""Where a model's files are: in a folder, at one commit on the Hub, or in the Hub's cache."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from torch import Tensor

CONFIGS = ("adapter_config.json", "config.json")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
# transformers does without these when their download fails, and so loses stop tokens or the chat template.
SMALL_FILES = (
    "*config.json",
    "litpolicy.json",
    "tokenizer*",
    "*tokens*.json",
    "chat_template.*",
    "vocab.*",
    "merges.*",
)


@dataclass(frozen=True)
class Location:
    """A model's files. Which exist is settled once, so that a failed download is never taken for a missing file."""

    name: str  # the Hub id, or the folder's absolute path
    files: frozenset[str]
    commit: str | None = None  # on the Hub
    cache_only: bool = False

    @property
    def options(self) -> Json:
        """What `from_pretrained` needs beside the name."""
        return {} if self.commit is None else {"revision": self.commit, "local_files_only": self.cache_only}

    def file(self, name: str) -> Path | None:
        """Fetch one of the files to this machine. Returns None if the model has no such file."""
        if name not in self.files:
            return None
        return Path(self.name, name) if self.commit is None else _download(self.name, name, self.options)

    def json(self, name: str) -> Json | None:
        """Read one of the files as JSON. Returns None if the model has no such file."""
        file = self.file(name)
        return None if file is None else dict(json.loads(file.read_text("utf-8")))

    def tensor_files(self) -> dict[str, str]:
        """Name the safetensors file that holds each tensor. It is empty for a model that is stored otherwise."""
        from safetensors import safe_open

        single = self.file(WEIGHTS)
        if single is None:
            return dict((self.json(WEIGHTS_INDEX) or {}).get("weight_map", {}))
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), WEIGHTS)

    def tensor(self, name: str, file: str) -> "Tensor":
        """Read one tensor from one of the safetensors files."""
        from safetensors import safe_open

        path = self.file(file)
        if path is None:
            raise OSError(f"it has no {file}")
        with safe_open(path, "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        return tensor


def locate(name: str, revision: str | None, warnings: Warnings) -> Location:
    """Find a folder or a Hub id. Where the Hub does not answer, its cache stands in."""
    from huggingface_hub import HfApi, constants

    folder = Path(name).expanduser()
    if folder.is_dir():  # by its absolute path, since an adapter must find its base from any working folder
        return Location(str(folder.resolve()), frozenset(os.listdir(folder)))
    try:
        api = HfApi()
        commit = api.model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        location = Location(name, frozenset(api.list_repo_files(name, revision=commit)), commit)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        in_cache = cached(name, revision)
        if in_cache is None:
            raise OSError(brief(error, 160)) from error
        if not constants.HF_HUB_OFFLINE:
            warnings.add(
                f"The Hub did not answer for {name}, so only its files in the cache are used. If that is meant, set "
                "HF_HUB_OFFLINE=1."
            )
        return in_cache
    for file in sorted(location.files):
        if file in CONFIGS:  # by the revision's own name, so that the cache knows that name when offline
            _download(name, file, {"revision": revision})
        elif "/" not in file and any(fnmatch(file, pattern) for pattern in SMALL_FILES):
            location.file(file)
    return location


def cached(name: str, revision: str | None) -> Location | None:
    """Find a Hub id in the cache, without asking the Hub."""
    from huggingface_hub import try_to_load_from_cache

    for config in CONFIGS:
        found = try_to_load_from_cache(name, config, revision=revision)
        if isinstance(found, str):
            snapshot = Path(found).parent
            return Location(name, frozenset(os.listdir(snapshot)), snapshot.name, cache_only=True)
    return None


def _download(name: str, file: str, options: Json) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, **options))
    except Exception as error:  # as above
        raise UsageError(
            f"{file} of {name} could not be downloaded ({brief(error, 120)}). Try again; "
            "for a gated model, run `hf auth login`."
        ) from error


def require_complete(location: Location, file: str) -> None:
    """Refuse a copy in the cache that lacks a file which the model is known to have."""
    require(
        file in location.files or not location.cache_only,
        f"model.model_name_or_path: {file} of {location.name} is not in the cache, and the Hub cannot be reached.",
    )
