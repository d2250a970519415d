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
_TYPOGRAPHY = str.maketrans("０１２３４５６７８９－−．\u00a0\u2009\u202f", "0123456789--.   ")
_FINAL_MARK = re.compile(r"####[\s*:]*([^\n]+?)[\s.*]*\Z")
_WORDS = re.compile(r"(?<![\\\w{])[^\W\d]{2,} +[^\W\d]{2,}")


def is_right(gold: str, reply: str) -> bool:
    return verify(_gold(gold), _answer_in(reply.rpartition("</think>")[2]), timeout_seconds=None)


@lru_cache(maxsize=1024)
def _gold(gold: str) -> list[Any]:
    """A gold is a bare expression, or a worked solution."""
    is_solution = "\\boxed" in gold or "####" in gold or _WORDS.search(gold)
    return (_answer_in(gold) if is_solution else []) or _answer_in(_boxed(gold))


def _answer_in(text: str) -> list[Any]:
    text = text.translate(_TYPOGRAPHY)
    # math-verify reads none of these as one number: 1 200, 1.5e3, and a minus straight after a Chinese character.
    text = re.sub(r"(?<![\d.,])\d{1,3}(?:(?: |\\,)\d{3})+(?!\d)", lambda match: re.sub(r"\D", "", match[0]), text)
    text = re.sub(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,2}(?![\w.]\d|\w)", lambda match: _in_full(match[0]), text)
    text = re.sub(r"[\u2e80-\ud7ff]+", r" \g<0> ", text)
    if (mark := _FINAL_MARK.search(text)) and "\\boxed" not in mark[1]:
        is_expression = not re.search(r"(?<![\\\w{])[^\W\d]{3,}", mark[1])
        text = _boxed(mark[1]) if is_expression else mark[1]
    return parse(text, _TARGETS, parsing_timeout=None)


def _in_full(number: str) -> str:
    return f"{Decimal(number):f}"


def _boxed(expression: str) -> str:
    return "\\boxed{" + re.sub(r"^\\[(\[]|\\[)\]]$|(?<!\\)\$", "", expression.strip()) + "}"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the trainer finishes its step and then closes the pipe.
    logging.disable()
    is_right("1", "\\boxed{1}")  # The first call builds the parsers.
    print("ready", flush=True)
    for line in sys.stdin:
        print(int(is_right(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
