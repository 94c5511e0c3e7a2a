"""The points that a formula is to explain: those of a table, or of a Nguyen problem (Uy et al. 2011)."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from litpolicy.data.account import Account, Entry
from litpolicy.data.cache import digest
from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import FileOptions, cased_key, column_key
from litpolicy.data.readers.tables import TOTALS_REASON, Table, numbered_names, read_table, total_rows
from litpolicy.data.roles import RoleFinder, require_columns, require_role
from litpolicy.data.splits import SPLITS, assign_splits, stated_splits
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array
from litpolicy.tasks.prompts import OTHER_TEXT

from .expression import BINARY, FUNCTIONS, Language, parse
from .grammar import MAX_VARIABLES
from .points import Points, variables_of

MAX_POINTS = 1_000_000
ROLES = {"target": ("y", "target")}
ERROR_WORDS = ("err", "error", "sigma", "std", "sd", "unc", "uncertainty")  # beside the target's name
TEXT_COLUMNS = {"messages", "prompt", "instruction", "query"}
TRAINING_POINTS = 20  # of a Nguyen problem
HELD_OUT_POINTS = 100


@dataclass(frozen=True)
class RegressionProblem:
    """Points to explain.

    Attributes:
        points: By split.
        names: Those of the inputs, and last of the target.
        headers: The same, spelt as the file does where that is one word. `T` then stays `T`.
        account: What became of a table's rows.
    """

    points: dict[str, Points]
    names: list[str]
    headers: list[str]
    account: Account | None = None

    @cached_property
    def fingerprint(self) -> int:
        """A hash of all the points."""
        arrays = [array for part in self.points.values() for array in (*part.inputs.values(), part.target)]
        arrays += [part.weights for part in self.points.values() if part.weights is not None]
        return digest(b"".join(array.tobytes() for array in arrays))


@dataclass(frozen=True)
class NguyenProblem:
    """A formula, and the range of each of its variables."""

    formula: str
    low: float
    high: float

    def points(self, count: int, seed: int) -> Points:
        """Draw points uniformly from the range."""
        names = ("x_1", "x_2") if "x_2" in self.formula else ("x_1",)
        rng = np.random.default_rng(seed)
        inputs = {name: rng.uniform(self.low, self.high, count) for name in names}
        expression = parse(self.formula, Language(names, (*BINARY, *FUNCTIONS), constants=False))
        assert expression is not None
        return Points(inputs, expression(inputs))


NGUYEN = {
    1: NguyenProblem("x_1**3 + x_1**2 + x_1", -1, 1),
    2: NguyenProblem("x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    3: NguyenProblem("x_1**5 + x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    4: NguyenProblem("x_1**6 + x_1**5 + x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    5: NguyenProblem("sin(x_1**2)*cos(x_1) - 1", -1, 1),
    6: NguyenProblem("sin(x_1) + sin(x_1 + x_1**2)", -1, 1),
    7: NguyenProblem("log(x_1 + 1) + log(x_1**2 + 1)", 0, 2),
    8: NguyenProblem("sqrt(x_1)", 0, 4),
    9: NguyenProblem("sin(x_1) + sin(x_2**2)", 0, 1),
    10: NguyenProblem("2*sin(x_1)*cos(x_2)", 0, 1),
    11: NguyenProblem("x_1**x_2", 0, 1),
    12: NguyenProblem("x_1**4 - x_1**3 + x_2**2/2 - x_2", 0, 1),
}


@dataclass(frozen=True)
class PointSource:
    """Where the points come from, and how they are split. `SymbolicData` documents the keys."""

    path: str | None = None
    nguyen: int = 1
    target: str | None = None
    inputs: list[str] | None = None
    errors: str | None = "auto"
    keep_totals: bool = False
    val_fraction: float = 0.2
    test_fraction: float = 0.2
    seed: int = 0
    options: FileOptions = field(default_factory=FileOptions)

    def __post_init__(self) -> None:
        require(self.nguyen in NGUYEN, f"data.nguyen must be from 1 to {len(NGUYEN)}, not {self.nguyen}.")
        names_columns = self.target or self.inputs
        require(self.path or not names_columns, "data.target and data.inputs name columns of data.path: set that too.")
        require(self.path or self.errors in (None, "auto"), "data.errors names a column of data.path: set that too.")

    def read(self) -> RegressionProblem:
        """Read and split the table, or without one draw the Nguyen problem's points."""
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        if self.path is None:
            self.options.warnings.add(f"data.path is not set, so the points are generated from Nguyen-{self.nguyen}.")
            return _nguyen_problem(NGUYEN[self.nguyen], fractions, self.seed)
        whole, is_total = self.read_rows()
        table = whole.without(is_total)
        target = _choose_target(table, self.target, self.options.warnings)
        errors = _choose_errors(table, self.errors, target, self.inputs or [])
        names = [*_choose_inputs(table, self.inputs, target, errors), target]
        needed = [*names, errors] if errors else names
        table, blanks = _without_blanks(table, needed, [] if self.inputs else names[:-1])
        points = _table_points(table, names, errors, fractions, self.seed)
        inputs = listing(f"{variable} = {name}" for variable, name in variables_of(names[:-1]).items())
        sizes = ", ".join(f"{split} {len(part.target):,}" for split, part in points.items())
        weighting = f", weighted by the errors in {errors}" if errors else ""
        log.info(f"Table: {target} from {inputs}{weighting}. Points: {sizes}.")
        used = sum(len(part.target) for part in points.values())
        unread = [name for name in table.frame.columns if name not in (*needed, "split")]
        remedy = "If they are points, set data.keep_totals."
        totals = Entry(int(is_total.sum()), TOTALS_REASON, whole.where(is_total.argmax()), remedy)
        account = Account(len(whole.frame), used, [totals, *blanks], unread=unread)
        return RegressionProblem(points, names, _headers(table, names), account)

    def read_rows(self) -> tuple[Table, Array]:
        """Read the whole table, and mark the rows that only total others."""
        table = read_table(str(self.path), replace(self.options, keeps_case=True))
        return table, np.zeros(len(table.frame), bool) if self.keep_totals else total_rows(table)


def _nguyen_problem(problem: NguyenProblem, fractions: dict[str, float], seed: int) -> RegressionProblem:
    """Draw a problem's training points, and fresh ones for each held-out split whose fraction is above 0."""
    counts = {"train": TRAINING_POINTS} | {split: HELD_OUT_POINTS for split, share in fractions.items() if share}
    points = {split: problem.points(count, derive_seed(seed, split)) for split, count in counts.items()}
    names = [*points["train"].inputs, "y"]
    return RegressionProblem(points, names, names)


def _column_called(table: Table, name: str) -> str:
    """Spell a name as the table does. Its case counts only between columns such as `M` and `m`."""
    return cased_key(name) if cased_key(name) in table.frame.columns else column_key(name)


def _has_a_twin(name: str, names: Iterable[str]) -> bool:
    return sum(column_key(other) == column_key(name) for other in names) > 1


def _is_called(table: Table, column: str, name: str) -> bool:
    """Whether the file spells a column with just this case."""
    return cased_key(table.headers.get(column, column)) == cased_key(name)


def _choose_target(table: Table, target: str | None, warnings: Warnings) -> str:
    path = table.name
    columns = [name for name in table.frame.columns if name != "split"]
    require(len(table.frame) <= MAX_POINTS, f"{path} has more than the limit of {MAX_POINTS:,} rows.")
    if target and cased_key(target) in columns:
        return cased_key(target)
    finder = RoleFinder(ROLES, {"target": target} if target else {}, key="data")
    finder.check(table)
    target = finder.find(columns).get("target", "")
    if not target and columns == numbered_names(len(columns)):
        target = columns[-1]
        warnings.add(
            f"{path} has no header, so its last column is taken to be the target. To choose, set data.target to one "
            f"of {columns[0]} to {target}."
        )
    hint = OTHER_TEXT if TEXT_COLUMNS & set(columns) else ""
    require_role(table, "target", target, key="data", hint=hint)
    return target


def _choose_errors(table: Table, errors: str | None, target: str, inputs: list[str]) -> str | None:
    """Name the column of the target's measurement errors, if there is one."""
    if errors is None:
        return None
    if errors != "auto":
        require_columns(table, [_column_called(table, errors)], "data.errors names")
        return _column_called(table, errors)
    spellings = {name for word in ERROR_WORDS for name in (f"{target}_{word}", f"{target}{word}", f"{word}_{target}")}
    others = [name for name in table.frame.columns if name not in [_column_called(table, one) for one in inputs]]
    if _has_a_twin(target, table.frame.columns):  # T_err is not the error of t
        found = [name for name in others if any(_is_called(table, name, spelling) for spelling in spellings)]
    else:
        found = [name for name in others if name in spellings]
    require(len(found) < 2, f"{table.name} has {listing(found)}. Set data.errors to one of them, or to null.")
    return found[0] if found else None


def _choose_inputs(table: Table, inputs: list[str] | None, target: str, errors: str | None) -> list[str]:
    path = table.name
    if inputs:
        inputs = [_column_called(table, name) for name in inputs]
        require_columns(table, inputs, "data.inputs names")
    else:
        others = [name for name in table.frame.columns if name not in ("split", target, errors)]
        inputs = [name for name in others if not np.isnan(read_numbers(table.frame[name])).all()]
    names = [*inputs, target]
    require("split" not in names, f"The column split of {path} holds rows out, so it can be neither input nor target.")
    require(len(set(names)) == len(names), "data.inputs must name each column once, and not the target.")
    require(errors not in names, "data.errors must name a column that is neither an input nor the target.")
    require(1 <= len(inputs) <= MAX_VARIABLES, f"Set data.inputs to between 1 and {MAX_VARIABLES} columns of {path}.")
    return inputs


def _without_blanks(table: Table, needed: list[str], guessed: list[str]) -> tuple[Table, list[Entry]]:
    """Leave out the rows that lack a needed cell. A `guessed` input may not cost most of the table."""
    is_dropped = np.zeros(len(table.frame), bool)
    entries = []
    for name in needed:
        is_blank = table.frame[name].isna().to_numpy()
        require(
            name not in guessed or is_blank.mean() <= 0.5,
            f"'{name}' is blank in most rows of {table.name}. Name the inputs, with or without it, in data.inputs.",
        )
        is_new = is_blank & ~is_dropped
        remedy = "If that is no input, name the others in data.inputs." if name in guessed else ""
        entries.append(Entry(int(is_new.sum()), f"'{name}' is blank", table.where(int(is_new.argmax())), remedy))
        is_dropped |= is_blank
    require(not is_dropped.all(), f"Every row of {table.name} has a blank in one of {listing(needed)}.")
    return table.without(is_dropped), entries


def _weights(table: Table, name: str) -> Array:
    errors = _finite_numbers(table, name, ", or set data.errors to null")
    place = table.where(int(errors.argmin()))
    require(errors.min() > 0, f"{place}: the error '{name}' must be above 0. Correct it, or set data.errors to null.")
    weights: Array = errors.min() / errors
    return weights


def _table_points(
    table: Table, names: list[str], errors: str | None, fractions: dict[str, float], seed: int
) -> dict[str, Points]:
    """Read the inputs and the target, by split. Rows with the same inputs stay in one split."""
    path = table.name
    inputs = [_finite_numbers(table, name) for name in names[:-1]]
    target = _finite_numbers(table, names[-1])
    whole = Points(variables_of(inputs), target, _weights(table, errors) if errors else None)
    _, groups = np.unique(np.stack(inputs, 1), axis=0, return_inverse=True)
    splits = assign_splits(groups.ravel(), stated_splits(table, "split"), fractions, seed)
    points = {split: whole[splits == index] for index, split in enumerate(SPLITS) if index in splits}
    require(np.ptp(target) > 0, f"The target '{names[-1]}' of {path} is constant, so there is nothing to explain.")
    require("train" in points, f"No row of {path} is left to train on. Lower data.val_fraction and data.test_fraction.")
    for split, part in points.items():
        require(
            np.ptp(part.target) > 0,
            f"The target is constant in the {len(part.target)} {split} rows of {path}, so R² has no meaning there. Add "
            "rows, or change data.val_fraction and data.test_fraction.",
        )
    return points


def _headers(table: Table, names: list[str]) -> list[str]:
    spellings = [table.headers.get(name, name) for name in names]
    return [word if word.isidentifier() else name for word, name in zip(spellings, names, strict=True)]


def input_columns(table: Table, names: dict[str, str], searched: list[str]) -> dict[str, Array]:
    """Read the columns that a formula's variables stand for, among those that were `searched`. A blank is NaN."""
    columns = {variable: _column_called(table, name) for variable, name in names.items()}
    require_columns(table, columns.values(), "the formula needs")
    for variable, name in names.items():
        is_its_twin = _has_a_twin(name, searched) and not _is_called(table, columns[variable], name)
        require(not is_its_twin, f"{table.name} lacks {name}, in just that case, which the formula needs.")
    return {variable: _finite_numbers(table, column, "") for variable, column in columns.items()}


def _finite_numbers(table: Table, name: str, way_out: str = ", or choose columns with data.inputs") -> Array:
    values = read_numbers(table.frame[name])
    cells = table.frame[name]
    bad = ~(np.abs(values) < 1e150) & cells.notna().to_numpy()
    if not bad.any():
        return values
    row = int(bad.argmax())
    if np.isnan(values[row]):
        fault = f"is '{brief(cells.iloc[row], 40)}', not a number"
    else:
        fault = f"is '{brief(cells.iloc[row], 40)}', over the limit of 1e150"
    raise UsageError(f"{table.where(row)}: '{name}' {fault}. Correct it{way_out}.")
