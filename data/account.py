"""The account of the input: what was read, what is used, and where the rest went."""

from dataclasses import asdict, dataclass, field

from litpolicy.errors import listing
from litpolicy.runtime.messages import counted
from litpolicy.runtime.types import Json

LARGE_LOSS = 0.1  # dropping more than this share of the rows is a warning


@dataclass(frozen=True)
class Entry:
    """Some rows, or parts of rows, that met the same fate."""

    count: int
    reason: str  # a clause without a full stop: "they have no prompt"
    first: str  # the place of the first one: "chats.jsonl, line 7"
    remedy: str = ""  # a sentence that names the key which would keep them, where there is one
    unit: str = "row"

    def __str__(self) -> str:
        return f"{counted(self.count, self.unit)}: {self.reason} (first at {self.first})"

    def with_remedy(self) -> str:
        """Write it as a full sentence, followed by the remedy."""
        return f"{self}. {self.remedy}".strip()


@dataclass
class Account:
    """What became of the rows that were read. `used` and the counts of `dropped` add up to `read`.

    Attributes:
        dropped: Rows that are in no split. Each is counted under one reason.
        partly_used: What is lost or changed within the used rows, such as a cut end or a turn that is not trained.
        unread: Columns and fields that nothing read.
        unscored: Used rows that are held out, and lie beyond the sample that is scored.
    """

    read: int
    used: int
    dropped: list[Entry] = field(default_factory=list)
    partly_used: list[Entry] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    unscored: list[Entry] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.dropped = [entry for entry in self.dropped if entry.count]
        self.partly_used = [entry for entry in self.partly_used if entry.count]

    def lines(self) -> list[str]:
        """Write the account as it is printed before training."""
        dropped = sum(entry.count for entry in self.dropped)
        lines = [f"Input: {counted(self.read, 'row')} read, {self.used:,} used, {dropped:,} dropped"]
        lines += [f"  Dropped {entry}." for entry in self.dropped]
        lines += [f"  {line}" for line in self._partial_losses()]
        lines += [f"  Held out but not scored, {entry.with_remedy()}" for entry in self.unscored]
        if self.unread:
            lines.append(f"  Read by nothing: {listing(self.unread)}")
        return lines

    def warnings(self) -> list[str]:
        """Write a sentence for each reason for which rows, or parts of them, are not used."""
        dropped = [
            f"{entry.count:,} of {self.read:,} rows are dropped: {entry.reason} (first at {entry.first})."
            for entry in self.dropped
        ]
        return dropped + self._partial_losses()

    def _partial_losses(self) -> list[str]:
        return [f"Among the used rows, {entry.with_remedy()}" for entry in self.partly_used]

    def loss_warning(self) -> str | None:
        """Say how to keep the rows, where more than a tenth of them is dropped."""
        lost = self.read - self.used
        if lost <= LARGE_LOSS * self.read:
            return None
        entries = sorted(self.dropped, key=lambda entry: -entry.count)
        causes = [f"{entry.count:,} because {entry.reason}. {entry.remedy}".strip() for entry in entries[:3]]
        return f"{lost:,} of {self.read:,} rows ({lost / self.read:.0%}) are not used: {' '.join(causes)}"

    def as_json(self) -> Json:
        """Return the report's `input`."""
        return asdict(self)
