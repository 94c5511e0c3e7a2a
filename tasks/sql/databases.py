"""Find the SQLite file that a question is about, and the schema that its prompt shows."""

import filecmp
import hashlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from litpolicy.data.cache import cache_folder
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.storage.formats import replacing

from . import prompt, sandbox, shop

SHOP = "shop"
ENDINGS = (".sqlite", ".sqlite3", ".db")


class ShownSchema(NamedTuple):
    """A database's schema as the prompt shows it, and what the account of the input says of that."""

    text: str
    remarks: tuple[str, ...]


class Databases:
    """The SQLite files of `data.database`: one file, a folder of them, or the generated shop."""

    def __init__(self, name: str, schema_style: prompt.SchemaStyle) -> None:
        self.name = name
        self.schema_style = schema_style
        self._schemas: dict[Path, ShownSchema] = {}

    @cached_property
    def files(self) -> dict[str, Path]:
        """Each file by its key."""
        return _find_files(self.name)

    @cached_property
    def is_folder(self) -> bool:
        """Whether a row's `db_id` chooses among the files."""
        return Path(self.name).expanduser().is_dir()

    def key_of(self, db_id: object) -> str:
        """Return the key of a row's database. Its `db_id` is looked up, and never becomes part of a path."""
        if db_id in (None, ""):
            require(len(self.files) == 1, "data.database is a folder of several databases, so each row needs a db_id.")
            return next(iter(self.files))
        if str(db_id) in self.files:
            return str(db_id)
        namesakes = [key for key in self.files if key.lower().endswith(ENDINGS) and Path(key).stem == str(db_id)]
        require(not namesakes, f"data.database holds {listing(namesakes)}, which differ. Give one of these as db_id.")
        raise UsageError(f"data.database holds no database called '{brief(db_id, 60)}'.")

    def schema(self, file: Path) -> ShownSchema:
        """Describe a file's tables. They are read once, so all prompts of a run show the same."""
        if file not in self._schemas:
            schema = sandbox.schema(file)
            left_out = listing(schema["unreadable"], 5)
            remarks = (f"their prompt leaves out {left_out}, which SQLite cannot read",) if left_out else ()
            self._schemas[file] = ShownSchema(prompt.schema_text(schema["tables"], self.schema_style), remarks)
        return self._schemas[file]


def _find_files(name: str) -> dict[str, Path]:
    """Find the files of `data.database`, by `db_id`. A folder may keep each in a subfolder, as Spider does.

    Files that have the same name and differ go by their paths within the folder.
    """
    path = Path(name).expanduser()
    if name == SHOP and not path.exists():
        return {SHOP: _shop_file()}
    require(path.exists(), f"data.database: {name} does not exist.")
    if not path.is_dir():
        return {path.stem: path.resolve()}
    files = sorted(file for file in (*path.glob("*"), *path.glob("*/*")) if file.suffix.lower() in ENDINGS)
    by_stem: dict[str, list[Path]] = {}
    for file in files:
        if not file.name.startswith("."):
            by_stem.setdefault(file.stem, []).append(file)
    found = {}
    for stem, namesakes in by_stem.items():
        filled = [file for file in namesakes if file.is_file() and file.stat().st_size] or namesakes[-1:]
        if all(filecmp.cmp(file, filled[-1], shallow=False) for file in filled[:-1]):
            found[stem] = filled[-1].resolve()
        else:
            found |= {file.relative_to(path).as_posix(): file.resolve() for file in filled}
    require(found, f"data.database: {name} holds no file that ends in {', '.join(ENDINGS)}.")
    return found


def _shop_file() -> Path:
    """Return the generated shop, which is written to the cache once for each version of its code."""
    with cache_folder() as folder:
        version = hashlib.sha256(Path(shop.__file__).read_bytes()).hexdigest()[:16]
        file = folder / f"shop-{version}.sqlite"
        with FileLock(file.with_suffix(".lock")):
            if not file.is_file():
                with replacing(file) as scratch:
                    shop.write_shop(scratch)
    return file
