"""The reward for answers that are mathematics: fractions, roots, tuples, intervals and expressions, in LaTeX or not."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from decimal import Decimal

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from rlhf.data.cells import brief, is_blank
from rlhf.data.columns import listing
from rlhf.data.example import Example
from rlhf.rewards.base import Reward, TrainerState
from rlhf.types import Trajectory

SECONDS_PER_REPLY = 5.0


def gold_text(example: Example, reward: str) -> str:
    """The row's `answer`, or else a worked `solution` that marks its result."""
    answer, solution = example.columns.get("answer"), example.columns.get("solution")
    is_prose = isinstance(solution, str) and len(solution) > 80 and not ("\\boxed" in solution or "####" in solution)
    if is_blank(answer) and isinstance(solution, str | int | float) and not is_prose:
        answer = solution
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if "answer" not in example.columns and answer is None:
        raise UserError(
            f"{example.place}: the {reward} reward needs an 'answer' column, and the other columns are "
            f"{listing(example.columns)}. Name yours with --columns answer=MY_COLUMN."
        )
    if is_blank(answer) or isinstance(answer, list | dict) or not str(answer).strip():
        raise UserError(f"{example.place}: the {reward} reward needs one answer in 'answer', which is {brief(answer)}.")
    return f"{Decimal(repr(float(answer))):f}" if isinstance(answer, float) else str(answer)


class Math(Reward):
    """1 where the reply's final answer equals the row's `answer` as mathematics, by math-verify, and otherwise 0."""

    name = "math"

    def __init__(self) -> None:
        self.worker: _Worker | None = None

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        verdicts = [self._is_right(gold_text(reply.example, self.name), reply.answer) for reply in replies]
        if undecided := [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict is None]:
            say(
                f"The math reward gave up on {len(undecided)} of {len(replies)} replies after {SECONDS_PER_REPLY:g} "
                f"seconds each, and scored them 0. The first is for {undecided[0].example.place}.",
                from_any_process=True,
            )
        return [float(bool(verdict)) for verdict in verdicts]

    def _is_right(self, gold: str, reply: str) -> bool | None:
        self.worker = self.worker or _Worker()
        if (verdict := self.worker.ask(gold, reply)) is None:
            self.worker = None
        return verdict

    def check(self, example: Example) -> None:
        gold_text(example, self.name)

    def metrics(self, reply: Trajectory, score: float | None) -> dict[str, float | None]:
        return {"accuracy": score}


class _Worker:
    """A process running math_worker.py, which ends when this object does."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "rlhf.rewards.math_worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, _stop, self.process)
        assert self.process.stdin and self.process.stdout
        self.questions, self.answers = self.process.stdin, self.process.stdout
        if not self.answers.readline():
            raise UserError("The math reward cannot start math-verify. Its error is above.")

    def ask(self, gold: str, reply: str) -> bool | None:
        """None if it ran out of time or memory, after which it is of no more use."""
        limit = threading.Timer(SECONDS_PER_REPLY, self.process.kill)
        limit.start()
        try:
            print(json.dumps([gold, reply]), file=self.questions, flush=True)
            answer = self.answers.readline()
        except BrokenPipeError:
            answer = ""
        finally:
            limit.cancel()
        return answer.strip() == "1" if answer else None


def _stop(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()
