"""The user's own rewards, tools and environments: loading them, awaiting them and describing their errors."""

import asyncio
import importlib.util
import inspect
import sys
import threading
import traceback
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.run.trust import remember
from rlhf.data.columns import listing

_MODULE_PREFIX = "user_file_"
_STARTING_THE_LOOP = threading.Lock()


def load_callable(spec: str, flag: str) -> Callable[..., Any]:
    """`file.py:function` or `file.py:Class`."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{flag} {spec}: name a file and something in it, as in my_file.py:my_name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{flag} {spec}: there is no file {file}.")
    remember(path)
    module = _import_file(path, path.stat().st_mtime_ns)
    if not callable(found := getattr(module, name, None)):
        defined = (key for key, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__)
        raise UserError(f"{flag} {spec}: {file} has no function or class {name!r}. It has: {listing(defined)}.")
    return found


@cache
def _import_file(path: Path, version: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE_PREFIX + path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"The file {path} does not load: {describe_error(error)}") from error
    return module


def fingerprint_of(code: Callable[..., Any]) -> str:
    """Of its whole file if that was named, and otherwise of its own source, which may sit in a recipe."""
    code = getattr(code, "func", code)
    with suppress(OSError, TypeError):  # Not every callable has source.
        if str(getattr(code, "__module__", "")).startswith(_MODULE_PREFIX):
            return f"{zlib.crc32(Path(sys.modules[code.__module__].__file__ or '').read_bytes()):08x}"
        return f"{zlib.crc32(inspect.getsource(code).encode()):08x}"
    return ""


def as_future(result: Any, timeout: float | None = None) -> Future[Any]:
    """What a plain or an async function has returned. A coroutine is started, and is cancelled after `timeout`."""
    future: Future[Any] = Future()
    if inspect.isawaitable(result):
        with _STARTING_THE_LOOP:  # Tools come here from many threads at once.
            loop = _event_loop()
        asyncio.run_coroutine_threadsafe(_settle(future, result, timeout), loop)
    else:
        future.set_result(result)
    return future


async def _settle(future: Future[Any], call: Awaitable[Any], timeout: float | None) -> None:
    try:
        async with asyncio.timeout(timeout):
            future.set_result(await call)
    except (Exception, SystemExit) as error:  # SystemExit would end the loop, and leave the caller waiting.
        future.set_exception(error)
    except asyncio.CancelledError:
        future.set_exception(RuntimeError("The call was cancelled."))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as an async client stays bound to its first. A notebook's thread has a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def describe_error(error: BaseException) -> str:
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{where}"
