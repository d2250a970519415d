"""Run folders get shared, so they record only those arguments of an environment that are known to be no secret."""

import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from classic.runtime.run.secrets import REDACTED, redact

_PUBLISHED = ("gymnasium", "ale_py")
_SECRET_NUMBER = re.compile(r"(?i)(?:^|[_-])(?:pin|otp)(?:$|[_-])|passw|passcode|secret|(?:token|api_?key)$")


def public_arguments(arguments: Mapping[str, Any], *makers: Any) -> dict[str, Any]:
    """Numbers, paths that exist, and text that the code of the environment's class or factory spells out itself."""
    modules = [sys.modules.get(getattr(maker, "__module__", "")) for maker in makers]
    is_published = all(module and module.__name__.partition(".")[0] in _PUBLISHED for module in modules)
    source = ""
    for maker, module in zip(makers, modules, strict=True) if arguments and not is_published else ():
        # The script that is running may be the very one that spells out a secret, to pass it in.
        is_running = any(
            frame.f_globals.get("__name__") == getattr(module, "__name__", "")
            for frame, _ in traceback.walk_stack(None)
        )
        with suppress(OSError, TypeError):
            source += inspect.getsource(maker if is_running else module)  # type: ignore[arg-type]

    def public(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: public(key, each) for key, each in value.items()}
        if isinstance(value, list):
            return [public(name, each) for each in value]
        if isinstance(value, str):
            is_known = is_published or not value or os.path.exists(value)  # noqa: PTH110  Path raises on long text.
            return value if is_known or f'"{value}"' in source or f"'{value}'" in source else REDACTED
        return REDACTED if _SECRET_NUMBER.search(name) else value

    return dict(json.loads(redact(json.dumps(public("", arguments)))))


def without_values(message: str, arguments: Mapping[str, Any]) -> str:
    """For an error from an environment. gymnasium adds all of its arguments, and its own text may quote some."""
    message = message.partition(" was raised from the environment creator")[0]
    for text in sorted(_texts(arguments), key=len, reverse=True):
        message = message.replace(text, REDACTED) if len(text) > 3 else message
    return message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
