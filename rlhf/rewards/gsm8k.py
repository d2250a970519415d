"""The reward for word problems with one number as the answer."""

import re
from collections.abc import Sequence
from fractions import Fraction

from classic.runtime.errors import UserError
from rlhf.data.cells import brief
from rlhf.data.example import Example
from rlhf.rewards.base import Reward, TrainerState
from rlhf.rewards.math_answers import gold_text
from rlhf.types import Trajectory

# A dash after a digit, a letter or a bracket is a subtraction or a hyphen, not a sign. Chinese and Japanese
# have no spaces, so after their characters it is a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?:(?<![\w)-])|(?<=[\u2e80-\ud7ff]))-)?[$€£]?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?: \d{3})+(?!\d))(?:\.\d+)?"
    r"|(?<![\d,])\d+,(?P<decimals>\d{1,2})(?!,?\d)|\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2}(?!\d))?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>0*[1-9]\d*))?"
)
# A number next to one of these is part of an expression, and not the answer: the 7 of 3\sqrt{7}.
_OPERATOR_BEFORE = re.compile(r"(?:\\sqrt\s?\{?|sqrt\(|√\(?|\^\{?|\}\{|(?:π|\\pi) ?/ ?)\Z")
_OPERATOR_AFTER = re.compile(r"\s?(?:\\pi|π|\\sqrt|√|\^(?!\{?\\circ)|\}\{)")
_HASHES = re.compile(r"####[\s*:]{0,9}(?:(?:the )?(?:final )?answer(?: is)?[\s*:]{0,9})?(?=[$€£]?-?[$€£]?\.?\d)", re.I)
_HEADING = re.compile(r"\d{1,2}[.)] +\**[A-Za-z].*\n\D*\d")  # Markdown's "#### 2. Add them", with more to come
_BOXED = re.compile(r"\\boxed\s?\{((?:[^{}]|\{[^{}]{0,200}\}){0,200})\}")
_FRACTION = re.compile(r"(?:(?<![\d.])(\d{1,9}) ?)?\\[dt]?frac\{(-?\d{1,99})\}\{(\d{1,99})\}")  # 2\frac{1}{2} is 5/2
_UNIT = re.compile(r"\\(?:text|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?")
_SUM = re.compile(r"^[-+*/×÷x()$\d.,\s]{1,200}=")  # "#### 9 * 2 = 18"
_ALTERNATIVE = re.compile(r"\s?(?:,|;|or|and)? ?-?\d")
_PLAIN_NUMBER = re.compile(r"[$€£]?-?[$€£]?(?:\d{1,3}(?:,\d{3})+|\d*)\.?\d*(?:/\d+)?(?:\\?%|\$|\.)?")
_MAX_DIGITS = 100


def final_answer(text: str, *, strict: bool = False) -> Fraction | None:
    """The number in the last `####` or `\\boxed{}`, or else the last number. `strict` demands `####`."""
    text = _plain(text)
    marks = [mark for mark in _HASHES.finditer(text) if not _HEADING.match(text, mark.end())]
    marks += () if strict else (box for box in _BOXED.finditer(text) if box[1].strip())
    if not marks:
        numbers = [] if strict else list(_NUMBER.finditer(text))
        return _value(numbers[-1]) if numbers else None
    mark = max(marks, key=re.Match.start)
    if mark.re is _BOXED:
        boxed = _UNIT.sub("", mark[1].rpartition("=")[2]).replace("- ", "-")
        numbers = list(_NUMBER.finditer(boxed))
        return _value(numbers[0]) if len(numbers) == 1 and not re.search(r"\d[nxyz]\b", boxed) else None
    line = text[mark.end() :].partition("\n")[0]
    number = _NUMBER.search(line := _SUM.sub("", line))
    return _value(number) if number and not _ALTERNATIVE.match(line, number.end()) else None


def _plain(text: str) -> str:
    """Undo the ways that LaTeX and typography write a number."""
    for written, plain in (
        ("−", "-"),
        ("–", "-"),
        ("－", "-"),
        ("．", "."),
        ("\u202f", " "),
        ("{,}", ","),
        ("\\,", ""),
        ("\\!", ""),
        ("\\$", "$"),
    ):
        text = text.replace(written, plain)
    if "frac" not in text:
        return text
    text = re.sub(r"frac(\d)(\d)", r"frac{\1}{\2}", text)
    return _FRACTION.sub(lambda match: f"{int(match[1] or 0) * int(match[3]) + int(match[2])}/{match[3]}", text)


def _value(number: re.Match[str]) -> Fraction | None:
    text, (start, end) = number.string, number.span()
    is_operand = _OPERATOR_BEFORE.search(text, max(start - 9, 0), start) or _OPERATOR_AFTER.match(text, end)
    if is_operand or len(number[0]) > _MAX_DIGITS:
        return None
    digits = number["value"].replace(",", "." if number["decimals"] else "").replace(" ", "")
    value = Fraction(digits) / int(number["divisor"] or 1)
    return -value if number["sign"] else value


def gold_answer(example: Example) -> Fraction:
    """A plain number, alone or as what a worked solution marks as its result."""
    given = gold_text(example, "gsm8k")
    text = _plain(given.rpartition("####")[2])
    if "\\boxed" in text and (boxed := _BOXED.match(text, text.rindex("\\boxed"))):
        text = boxed[1]
    text = text.strip()
    if text.isdecimal() and len(text) <= _MAX_DIGITS:  # Nearly every gold is, and is read much sooner for it.
        return Fraction(int(text))
    if re.fullmatch(r"-?\d+,(\d{1,2}|\d{4,})", text):
        raise UserError(f"{example.place}: the answer {brief(given)} has a decimal comma. Write it with a point.")
    if len(text) > _MAX_DIGITS or not _PLAIN_NUMBER.fullmatch(text) or (gold := final_answer(text)) is None:
        raise UserError(
            f"{example.place}: the gsm8k reward needs a number in 'answer', which is {brief(given)}. "
            "For LaTeX and other mathematics, use --reward math."
        )
    return gold


class GSM8K(Reward):
    """1 where the reply's final answer is the number in the row's `answer`, and otherwise 0."""

    name = "gsm8k"

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        return [float(final_answer(reply.answer) == gold_answer(reply.example)) for reply in replies]

    def check(self, example: Example) -> None:
        gold_answer(example)

    def metrics(self, reply: Trajectory, score: float | None) -> dict[str, float | None]:
        gold = gold_answer(reply.example)
        return {
            "accuracy": score,
            "strict_accuracy": float(final_answer(reply.answer, strict=True) == gold),
        }
