"""The count of what was left out of a split, so that every loss is reported."""

from collections import Counter
from dataclasses import dataclass, field

from classic.runtime.errors import UserError

# A few bad rows are in every large file. More than this share means that the file is being misread.
MAX_UNUSABLE_SHARE = 0.05


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows and pairs that were understood but teach nothing, by the reason: "ties"."""
    remarks: Counter[str] = field(default_factory=Counter)
    """Rows that were kept but not simply as written, by the sentence that says how."""
    unusable: int = 0
    first_problem: str = ""

    def add_unusable(self, problem: str, rows: int = 1) -> None:
        self.unusable += rows
        self.first_problem = self.first_problem or problem

    def refuse_if_many_unusable(self, rows: int) -> None:
        if self.unusable > MAX_UNUSABLE_SHARE * rows:
            count = (
                f"\n{self.unusable:,} of {rows:,} rows cannot be used, which is over {MAX_UNUSABLE_SHARE:.0%} of them."
            )
            raise UserError(self.first_problem + (count if self.unusable > 1 else ""))

    def losses(self) -> str:
        return ", ".join(f"{number:,} {what}" for what, number in self.dropped.items())

    def sentences(self) -> list[str]:
        sentences = [f"Dropped {self.losses()}."] if self.dropped else []
        sentences += [f"In {rows(number)}, {remark}." for remark, number in self.remarks.items()]
        if self.unusable:
            sentences.append(f"Skipped {rows(self.unusable)} that cannot be used. The first is {self.first_problem}")
        return sentences


def rows(number: int) -> str:
    return f"{number:,} row{'' if number == 1 else 's'}"
