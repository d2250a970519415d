"""Python functions that the model may call. Whatever goes wrong in a call goes back to the model as an error."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import name_of
from classic.runtime.run.secrets import redact
from classic.runtime.system.signals import interruptible
from rlhf.rewards.user_code import as_future

Tool = Callable[..., Any]


@dataclass(frozen=True)
class Result:
    name: str
    text: str
    failed: bool = False

    @classmethod
    def error(cls, name: str, message: str) -> "Result":
        """In TRL's form. An HTTP client's error may quote a key, which must reach neither the model nor the logs."""
        return cls(name, str({"error": redact(message)}), failed=True)


def schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """From their type hints and docstrings."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        try:
            schema = get_json_schema(tool)
        except Exception as error:  # transformers has several kinds, and all are faults of the function.
            raise UserError(
                f"The tool {name_of(tool)} needs type hints, and a docstring that describes each argument under "
                f"`Args:`. {error}"
            ) from None
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise UserError(f"Two tools are named {tool.__name__}. Rename one.")
    return list(schemas.values())


@dataclass
class Toolbox:
    """The tools of one episode."""

    tools: Mapping[str, Tool]
    timeout: float
    """Seconds for each call. With 0 there is no limit, and calls run in the caller's thread."""
    has_stray_call: bool = False
    """Whether a call has timed out. A thread cannot be stopped, so it may still be running."""

    def start(self, calls: Sequence[Mapping[str, Any]]) -> Future[list[Result]]:
        """A turn's calls run in order, since one may depend on another's effects."""

        def run_all() -> list[Result]:
            return [self._run(call["function"]["name"], call["function"]["arguments"]) for call in calls]

        if self.timeout:
            return _in_thread(run_all)
        with interruptible("A tool"):
            return as_future(run_all())

    def _run(self, name: str, arguments: Mapping[str, Any]) -> Result:
        if name not in self.tools:
            return Result.error(name, f"There is no tool {name}. The tools are: {', '.join(self.tools)}.")

        def call() -> str:
            # The coroutine gets a little longer, so that it is the wait below that reports a time-out.
            return str(as_future(self.tools[name](**arguments), self.timeout * 1.1 or None).result())

        try:
            if not self.timeout:
                return Result(name, call())
            if wait([running := _in_thread(call)], self.timeout).done:
                return Result(name, running.result())
        except (Exception, SystemExit) as error:
            return Result.error(name, str(error) or type(error).__name__)
        self.has_stray_call = True
        return Result.error(name, f"The call timed out after {self.timeout:g} seconds.")


def _in_thread[T](work: Callable[[], T]) -> Future[T]:
    """Not in a pool, which would run out of workers as calls hang, and would wait for them at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(RuntimeError(str(error) or type(error).__name__))

    threading.Thread(target=run, daemon=True).start()
    return future
