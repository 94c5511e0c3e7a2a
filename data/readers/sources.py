"""Find the local files for `data.path`: a file, a folder, a glob, an `hf://` URL or a Hub data set id.

An archive is read as a folder. After a colon, a path may name files within an archive, or a workbook's sheet.
"""

import glob
import os
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePath
from urllib.parse import unquote

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings

from .archives import ARCHIVES, WORKBOOKS, PartPath, is_archive, is_hidden, members, split_part

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HUB_URL = re.compile(  # the Hub's own two kinds of revision may keep their slashes; any other writes them as %2F
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?/?(?P<inside>.*)"
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NOTE = re.compile(r"(read_?me|licen[cs]e|copying|notice|source|note|citation|changelog|requirement)s?(\W|_|$)", re.I)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def ending(path: PurePath) -> str:
    """Return the ending that names a file's format, looking through compression: `.csv` for `a.CSV.gz`."""
    path = PurePath(split_part(path, WORKBOOKS)[0])
    if path.suffix.lower() in COMPRESSIONS:
        path = PurePath(path.stem)
    return path.suffix.lower()


def is_hub_id(path: str, endings: Collection[str]) -> bool:
    """Whether a path is `owner/name`, and not the misspelt name of something on this machine."""
    return bool(_HUB_ID.fullmatch(path)) and not Path(path).parent.exists() and not _is_data_file(path, endings)


def find_files(path: str, endings: Collection[str], warnings: Warnings | None = None) -> dict[Path, str | None]:
    """Find the local files that a path stands for, each with the split that its name gives it.

    Names give splits only where at least one of them says `train`.
    """
    outer, sheet = split_part(path, WORKBOOKS)
    outer, inside = split_part(outer, ARCHIVES)
    local = Path(outer).expanduser()
    if local.is_file():
        if not is_archive(local):
            _require_known_type(outer, ending(local), endings)
        files = {"": local}
    else:
        files = _data_files(_files_at(outer, endings), outer, endings, warnings)
    for name, archive in list(files.items()):
        if is_archive(archive) and (inside or ending(archive) not in endings or len(members(archive)) != 1):
            del files[name]
            packed = _files_within(archive, inside, endings, warnings)
            files |= {f"{name}/{member}": file for member, file in packed.items()}
    splits = {PartPath(f"{file}:{sheet}") if sheet else file: _split_of(name) for name, file in sorted(files.items())}
    is_one_file = local.is_file() and len(files) == 1
    return splits if "train" in splits.values() and not is_one_file else dict.fromkeys(splits)


def _files_at(path: str, endings: Collection[str]) -> dict[str, Path]:
    """Find the files of a folder, a glob or a place on the Hub, by their names within it."""
    local = Path(path).expanduser()
    if local.is_dir():
        return {str(file.relative_to(local)): file for file in local.rglob("*") if file.is_file()}
    if path.startswith("hf://") or is_hub_id(path, endings):
        return _download(path, endings)
    require("://" not in path, "data.path takes local paths, hf:// URLs and Hub ids. Download other URLs first.")
    files = _glob(str(local))
    require(files, f"data.path: {path} does not exist.")
    return files


def _files_within(archive: Path, inside: str, endings: Collection[str], warnings: Warnings | None) -> dict[str, Path]:
    """Find an archive's data files: all of them, or those that `inside` names as a file, a folder or a glob."""
    names = members(archive)
    within = f"{inside.rstrip('/')}/"
    chosen = [name for name in names if not inside or name == inside or name.startswith(within)]
    chosen = chosen or [name for name in names if fnmatch(name, inside)]
    require(chosen, f"data.path: {archive} holds no {inside or 'file'}. It has: {listing(names, 10) or 'nothing'}.")
    files = _data_files({name: PartPath(f"{archive}:{name}") for name in chosen}, str(archive), endings, warnings)
    nested = [name for name in files if is_archive(name) or name.lower().endswith(COMPRESSIONS)]
    require(not nested, f"{archive} holds files that are packed again: {listing(nested, 4)}. Unpack it first.")
    return files


def _data_files(
    files: dict[str, Path], path: str, endings: Collection[str], warnings: Warnings | None
) -> dict[str, Path]:
    """Keep the data files. Beside others, a workbook or an archive is most often their copy or their description."""
    names = sorted(name for name in files if _is_data_file(name, endings))
    require(names, f"data.path: {path} holds no data file. Looked for: {listing(endings)}.")
    packed = [name for name in names if ending(PurePath(name)) not in set(endings) - set(WORKBOOKS)]
    if packed and any(name not in packed and not NOTE.match(PurePath(name).name) for name in names):
        names = [name for name in names if name not in packed]
        if warnings is not None:
            warnings.add(f"Beside the other data files of {path}, these are not read: {listing(packed, 6)}.")
    return {name: files[name] for name in names}


def named_split(path: str, endings: Collection[str]) -> str | None:
    """Return the split that a single file is named after, as `gsm8k_test.jsonl` is. `train_test.csv` has none."""
    is_hub_file = path.startswith("hf://") and _is_data_file(path, endings) and not glob.has_magic(path)
    if not is_hub_file and not Path(split_part(path, (*ARCHIVES, *WORKBOOKS))[0]).expanduser().is_file():
        return None
    splits = set(_splits_named_in(PurePath(path).name))
    return splits.pop() if len(splits) == 1 else None


def listed_splits(paths: list[str]) -> list[str | None]:
    """Return the split that its name gives each entry of a list, as it would in a folder.

    Of the folders above an entry, only the one in which the paths part counts, and only if it is called just that.
    """
    parts = [PurePath(path).parts or ("",) for path in paths]
    shared = len(os.path.commonprefix([own[:-1] for own in parts]))  # noqa: RUF071 (of parts, not of letters)
    splits = [_split_of(own[-1]) or SPLIT_NAMES.get(own[shared].lower()) for own in parts]
    return splits if "train" in splits else [None] * len(paths)


def require_one_path(path: object) -> None:
    """Refuse a list or a table in memory, for a DataModule that reads tables from files."""
    require(
        isinstance(path, str | PurePath | None),
        "Only text data takes a list or a DataFrame as data.path. For a table, give one file, or a folder or a glob "
        "of files with the same columns. Save a DataFrame with to_parquet.",
    )


def _require_known_type(path: str, found: str, endings: Collection[str]) -> None:
    require(found not in (".7z", ".rar"), f"{path} is an archive of a kind that is not read. Unpack it, or use .zip.")
    hint = " For logged episodes, use iql_logs.yaml." if found in (".h5", ".hdf5", ".npz") else ""
    require(found in endings, f"{path} has an unknown file type. Use one of: {listing(endings)}.{hint}")


def _glob(pattern: str) -> dict[str, Path]:
    """Find the files that match, by their names below the pattern's fixed folders, which must not name a split."""
    matches = [Path(name) for name in glob.glob(pattern, recursive=True) if Path(name).is_file()]
    before_wildcard = re.split(r"[*?\[]", pattern)[0]
    fixed_folders = len(Path(before_wildcard + "name").parent.parts)
    return {str(Path(*file.parts[fixed_folders:])): file for file in matches}


def _is_data_file(name: str, endings: Collection[str]) -> bool:
    path = PurePath(name)
    return (ending(path) in endings or is_archive(name)) and not is_hidden(name) and path.name not in _NOT_DATA


def _split_of(name: str) -> str | None:
    """Return the split that the last telling word of a name stands for."""
    return next(reversed(_splits_named_in(name)), None)


def _splits_named_in(name: str) -> list[str]:
    return [SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", name.lower()) if word in SPLIT_NAMES]


def _download(path: str, endings: Collection[str]) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download, snapshot_download

    parts = _HUB_URL.fullmatch(path if path.startswith("hf://") else f"hf://datasets/{path}")
    if parts is None:
        raise UsageError(f"data.path: {path} should look like hf://datasets/OWNER/NAME/FILE.")
    repo = parts["repo"]
    inside = parts["inside"].rstrip("/")
    revision = unquote(parts["revision"] or "main")
    try:  # both calls fall back on the cache where the Hub is out of reach
        if _is_data_file(inside, endings) and not glob.has_magic(inside):
            return {inside: Path(hf_hub_download(repo, inside, repo_type="dataset", revision=revision))}
        patterns = _hub_patterns(inside, endings)
        folder = Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UsageError(
            f"data.path: {path} is not on this machine and could not be fetched from the Hub ({brief(error, 120)}). "
            "Check the name; for private data, run `hf auth login`."
        ) from error
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name: file for name, file in files.items() if any(fnmatch(name, pattern) for pattern in patterns)}


def _hub_patterns(inside: str, endings: Collection[str]) -> list[str]:
    """Spell out a folder or a glob within a repository, so that no other kind of file is downloaded."""
    suffixes = [suffix + compression for suffix in endings for compression in ("", *COMPRESSIONS)]
    any_case = ["".join(f"[{letter}{letter.upper()}]" for letter in suffix) for suffix in suffixes]
    patterns = [f"{inside}/*{suffix}".lstrip("/") for suffix in any_case]
    return [inside, *patterns] if glob.has_magic(inside) else patterns
