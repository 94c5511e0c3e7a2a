"""Find the SQLite file that a question is about."""

import filecmp
import hashlib
from pathlib import Path

from filelock import FileLock

from litpolicy.data.cache import cache_folder
from litpolicy.errors import brief, listing, require
from litpolicy.runtime.storage.formats import replacing

from . import shop

SHOP = "shop"
ENDINGS = (".sqlite", ".sqlite3", ".db")


def find_databases(name: str) -> dict[str, Path]:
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


def chosen_id(db_id: object, databases: dict[str, Path]) -> str:
    """Return the key of a row's database. Its `db_id` is looked up, and never becomes part of a path."""
    if len(databases) == 1 and db_id in (None, ""):
        return next(iter(databases))
    require(db_id not in (None, ""), "data.database is a folder of several databases, so each row needs a db_id.")
    if str(db_id) not in databases:
        namesakes = [key for key in databases if key.lower().endswith(ENDINGS) and Path(key).stem == str(db_id)]
        require(not namesakes, f"data.database holds {listing(namesakes)}, which differ. Give one of these as db_id.")
    require(str(db_id) in databases, f"data.database holds no database called '{brief(db_id, 60)}'.")
    return str(db_id)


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
