"""The process that compares answers for the `math` reward. Each line in is `[gold, reply]`, and each line out 0 or 1.

SymPy can compute for ever on an answer such as 9^{9^{9^9}}. Only a process can be stopped in the middle of that.
"""

import json
import logging
import re
import signal
import sys
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from math_verify.parser import ExprExtractionConfig

_TARGETS = (LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig())
_TYPOGRAPHY = str.maketrans("０１２３４５６７８９－−–．\u00a0\u2009\u202f", "0123456789---.   ")
_BOX = r"\\(?:boxed|fbox)\s?\{"
# Boxes with only a comma or a conjunction between them are one answer, such as an equation's two roots.
_ANOTHER_BOX = re.compile(r"\}(?:[\s$,;]|\\[()]|and|or|\w\s?=){0,20}" + _BOX)
_MARKS = (r"<answer>\s*([^<]+?)\s*</answer>", r"####[ *:]*(.+)", r"(?i)answer(?: is)?[ *:]+(.+)")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d]{3,}")
_UNITS = re.compile(r"(?<=[\d}])(?: +(?!(?:or|and)\b)[a-z]{3,})+\Z")
_CHOICE = re.compile(r"\\(?:textbf|mathrm|text)\{ ?\([A-E]\)[\\ ]*\}(?:\\ |[ ~])*(?=[^\s}])")  # AMC's "(C) 5"


def is_right(gold: str, reply: str) -> bool:
    # math-verify ignores a number's base.
    bases = [re.findall(r"\d_\{?(\d+)", text)[-1:] for text in (gold, reply)]
    if all(bases) and bases[0] != bases[1]:
        return False
    return verify(_gold(gold), _answer_in(reply), timeout_seconds=None)


@lru_cache(maxsize=1024)
def _gold(gold: str) -> list[Any]:
    """A gold is a bare expression, or a worked solution."""
    is_solution = "\\boxed" in gold or "####" in gold or len(_WORD.findall(_UNITS.sub("", gold))) > 1
    return (_answer_in(gold) if is_solution else []) or _answer_in(_boxed(gold))


def _answer_in(text: str) -> list[Any]:
    text = _CHOICE.sub("", text.translate(_TYPOGRAPHY))
    # math-verify reads none of these as one number: 1 200, 1.5e3, and a minus straight after a Chinese character.
    text = re.sub(r"(?<![\d.,])\d{1,3}(?:(?: |\\,)\d{3})+(?!\d)", lambda match: re.sub(r"\D", "", match[0]), text)
    text = re.sub(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,2}(?![\w.]\d|\w)", lambda match: _in_full(match[0]), text)
    text = re.sub(r"[\u2e80-\ud7ff]+", r" \g<0> ", text)
    text = re.sub(r"\\text\{\s*(-?[\d.,]+)[a-z ]*\}", r"\1", _final_part(text))
    # It would take a word for a product of letters, and so "east" for "seat".
    text = re.sub(r"\\boxed\{([A-Za-z]{4,})\}", r"\\boxed{\\text{\1}}", text)
    return parse(text, _TARGETS, parsing_timeout=None)


def _final_part(text: str) -> str:
    """From the last box, or else what the last mark points to, or else all of the text."""
    text = _ANOTHER_BOX.sub(", ", text.replace("\\boxed{}", ""))
    if starts := [box.start() for box in re.finditer(_BOX, text)]:
        return text[starts[-1] :]
    for mark in _MARKS:
        for marked in reversed(re.findall(mark, text)):
            if not _WORD.search(expression := _UNITS.sub("", marked.strip(" .*\r"))):
                return _boxed(expression)
            if mark == _MARKS[0]:
                return _boxed(marked) if marked.isalpha() else marked
    return text


def _in_full(number: str) -> str:
    return f"{Decimal(number):f}"


def _boxed(expression: str) -> str:
    return "\\boxed{" + re.sub(r"^\\[(\[]|\\[)\]]$|(?<!\\)\$", "", _UNITS.sub("", expression.strip())) + "}"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the trainer finishes its step and then closes the pipe.
    logging.disable()
    is_right("1", "\\boxed{1}")  # The first call builds the parsers.
    print("ready", flush=True)
    for line in sys.stdin:
        print(int(is_right(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
