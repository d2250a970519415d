"""Reward functions in TRL's convention, with every way that one can go wrong turned into a clear error."""

import asyncio
import copy
import importlib.util
import inspect
import math
import sys
import threading
import traceback
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import name_of
from classic.runtime.run.trust import remember
from rlhf.data.cells import brief
from rlhf.data.columns import listing, normalise
from rlhf.data.example import Example
from rlhf.rewards.base import Reward, TrainerState
from rlhf.types import Trajectory

RewardFunction = Callable[..., Any]
_MODULE_PREFIX = "reward_file_"
_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class FunctionReward(Reward):
    """Calls `function(prompts=..., completions=..., completion_ids=..., **one list a column)`."""

    def __init__(self, function: RewardFunction) -> None:
        self.function, self.name = function, name_of(function)
        self.logged: dict[str, float] = {}
        parameters = inspect.signature(function).parameters.values()
        by_name = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.accepted = None if takes_any else {each.name for each in by_name}
        self.needed = {each.name for each in by_name if each.default is each.empty}.difference(_SUPPLIED)
        self.columns: dict[str, None] = {}  # every column seen, since rows may differ in which they have

    @property
    def kind(self) -> str:
        return "a function"

    @property
    def fingerprint(self) -> str:
        """Of its whole file if that was named, and otherwise of the function alone, which may sit in a recipe."""
        function = getattr(self.function, "func", self.function)
        with suppress(OSError, TypeError):  # Not every callable has source.
            if str(getattr(function, "__module__", "")).startswith(_MODULE_PREFIX):
                return f"{zlib.crc32(Path(sys.modules[function.__module__].__file__ or '').read_bytes()):08x}"
            return f"{zlib.crc32(inspect.getsource(function).encode()):08x}"
        return ""

    def check(self, example: Example) -> None:
        self.columns.update(dict.fromkeys(example.columns))

    def finish_checks(self) -> None:
        if absent := {name for name in self.needed if not {name, normalise(name)} & self.columns.keys()}:
            raise UserError(
                f"The reward function {self.name} takes {listing(sorted(absent))}, but it can be given only "
                f"prompts, completions, completion_ids and the data's other columns: {listing(self.columns)}."
            )

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        try:
            scores = self._call(replies, state)
        except (Exception, SystemExit) as error:
            culprit = self._culprit(replies, state)
            where = culprit.example.place if culprit else f"the batch from {replies[0].example.place}"
            raise UserError(f"The reward function {self.name} failed on {where}: {_describe(error)}") from error

        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(replies):
            got = f"a list of {len(scores)}" if isinstance(scores, list | tuple) else brief(scores)
            raise UserError(
                f"The reward function {self.name} returned {got} for the {len(replies)} completions from "
                f"{replies[0].example.place} on. It should return a list with a number or None for each."
            )
        return [self._checked(score, reply) for score, reply in zip(scores, replies, strict=True)]

    def _call(self, replies: Sequence[Trajectory], state: TrainerState) -> Any:
        examples = [reply.example for reply in replies]
        columns = {name: [example.columns.get(name) for example in examples] for name in self.columns}
        columns |= {name: columns[normalise(name)] for name in self.needed - columns.keys()}
        completions = [
            copy.deepcopy(reply.messages) if reply.example.conversational else reply.text for reply in replies
        ]
        arguments: dict[str, Any] = columns | {
            "prompts": [copy.deepcopy(example.given_prompt) for example in examples],
            "completions": completions,
            "completion_ids": [reply.tokens.copy() for reply in replies],
            "trainer_state": state,
            "log_metric": lambda name, value: self.logged.update({name: float(value)}),
            "log_extra": lambda column, values: None,  # it fills TRL's table of completions, which we lack
        }
        if self.accepted is not None:
            arguments = {name: value for name, value in arguments.items() if name in self.accepted}
        result = self.function(**arguments)
        if not inspect.iscoroutine(result):
            return result
        scores, failure = asyncio.run_coroutine_threadsafe(_outcome_of(result), _event_loop()).result()
        if failure:
            raise failure
        return scores

    def _culprit(self, replies: Sequence[Trajectory], state: TrainerState) -> Trajectory | None:
        """A reply on which it fails alone. Found by halving, since a call may be slow or cost money."""
        is_confirmed = True
        while len(replies) > 1:
            first, second = replies[: len(replies) // 2], replies[len(replies) // 2 :]
            replies = first if (is_confirmed := self._fails(first, state)) else second
        return replies[0] if is_confirmed or self._fails(replies, state) else None

    def _fails(self, replies: Sequence[Trajectory], state: TrainerState) -> bool:
        try:
            self._call(replies, state)
        except (Exception, SystemExit):
            return True
        return False

    def _checked(self, score: Any, reply: Trajectory) -> float | None:
        if score is None:
            return None
        if hasattr(score, "__float__") and getattr(score, "ndim", 0) == 0 and math.isfinite(score):
            return float(score)
        raise UserError(
            f"The reward function {self.name} returned {brief(score)} for {reply.example.place}. "
            "A reward should be a finite number, or None to leave the completion out."
        )


def load_function(spec: str) -> RewardFunction:
    """`file.py:function`."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"--reward {spec}: there is no file {file}.")
    remember(path)
    module = _import_file(path, path.stat().st_mtime_ns)
    if not callable(function := getattr(module, name, None)):
        defined = (key for key, each in vars(module).items() if inspect.isfunction(each))
        raise UserError(f"--reward {spec}: {file} has no function {name!r}. It has: {listing(defined)}.")
    return function


@cache
def _import_file(path: Path, version: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE_PREFIX + path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"The reward file {path} does not load: {_describe(error)}") from error
    return module


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as an async client stays bound to its first. A notebook's thread has a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _outcome_of(call: Awaitable[Any]) -> tuple[Any, SystemExit | None]:
    try:
        return await call, None
    except SystemExit as error:  # It would end the loop, and leave its caller waiting.
        return None, error


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {str(error)[:300]}{where}"
