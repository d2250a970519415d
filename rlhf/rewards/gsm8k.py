"""The reward for word problems with one number as the answer."""

import re
from collections.abc import Sequence
from fractions import Fraction

from classic.runtime.errors import UserError
from rlhf.data.columns import brief, listing
from rlhf.data.example import Example
from rlhf.rewards.base import Reply, Reward, TrainerState

# A dash after a digit, a letter or a bracket is a subtraction or a hyphen, not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)-])-)?[$€£]?"
    r"(?P<value>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>0*[1-9]\d*))?"
)
_HASHES = re.compile(r"####[\s*:]{0,9}(?:(?:the )?(?:final )?answer(?: is)?[\s*:]{0,9})?(?=[$€£]?-?[$€£]?\.?\d)", re.I)
_HEADING = re.compile(r"\d{1,2}[.)] +\**[A-Za-z].*\n\D*\d")  # Markdown's "#### 2. Add them", with more to come
_BOXED = re.compile(r"\\boxed\s?\{((?:[^{}]|\{[^{}]{0,200}\}){0,200})\}")
_ALTERNATIVE = re.compile(r"\s?(?:,|;|or|and)? ?-?\d")
_MAX_DIGITS = 100


def final_answer(text: str, *, strict: bool = False) -> Fraction | None:
    """The number in the last `####` or `\\boxed{}`, or else the last number. `strict` demands `####`."""
    text = _plain(text)
    marks = [mark for mark in _HASHES.finditer(text) if not _HEADING.match(text, mark.end())]
    marks += () if strict else _BOXED.finditer(text)
    if not marks:
        numbers = [] if strict else list(_NUMBER.finditer(text))
        return _value(numbers[-1]) if numbers else None
    mark = max(marks, key=re.Match.start)
    if mark.re is _BOXED:
        numbers = list(_NUMBER.finditer(mark[1].rpartition("=")[2]))
        return _value(numbers[0]) if len(numbers) == 1 else None
    number = _NUMBER.search(line := text[mark.end() :].partition("\n")[0])
    return _value(number) if number and not _ALTERNATIVE.match(line, number.end()) else None


def _plain(text: str) -> str:
    """Undo the ways that LaTeX and typography write a number."""
    for written, plain in (("−", "-"), ("{,}", ","), ("\\,", ""), ("\\!", ""), ("\\$", "$")):
        text = text.replace(written, plain)
    return re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_DIGITS:
        return None
    value = Fraction(number["value"].replace(",", "")) / int(number["divisor"] or 1)
    return -value if number["sign"] else value


def gold_answer(example: Example) -> Fraction:
    if "answer" not in example.columns:
        raise UserError(
            f"{example.place}: the gsm8k reward needs an 'answer' column, and the other columns are "
            f"{listing(example.columns)}. Name yours with --columns answer=MY_COLUMN."
        )
    answer = example.columns["answer"]
    text = f"{answer:f}" if isinstance(answer, float) else str(answer)
    if re.fullmatch(r"\s*-?\d+,(\d{1,2}|\d{4,})\s*", text):
        raise UserError(f"{example.place}: the answer {brief(answer)} has a decimal comma. Write it with a point.")
    if (gold := final_answer(text)) is None:
        raise UserError(f"{example.place}: the gsm8k reward needs a number in 'answer', which is {brief(answer)}.")
    return gold


class GSM8K(Reward):
    """1 where the reply's final answer is the number in the row's `answer`, and otherwise 0."""

    name = "gsm8k"

    def __call__(self, replies: Sequence[Reply], state: TrainerState) -> list[float | None]:
        return [float(final_answer(reply.text) == gold_answer(reply.example)) for reply in replies]

    def check(self, example: Example) -> None:
        gold_answer(example)

    def measures(self, reply: Reply, score: float | None) -> dict[str, float | None]:
        gold = gold_answer(reply.example)
        return {
            "accuracy": score,
            "strict_accuracy": float(final_answer(reply.text, strict=True) == gold),
        }
