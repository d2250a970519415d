"""A user's function gets more than its usual arguments by naming them as parameters, as pytest's fixtures are."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import name_of

Extras = Mapping[str, Callable[[], Any]]
"""What is on offer, by name. Each is computed only if it is asked for."""


def extra_parameters(function: Any, usual: int) -> list[str]:
    """The parameters after the `usual` first ones that have no default."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[usual:]
    except ValueError:  # Many built-in functions have no signature.
        return []
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


def call_with(function: Callable[..., Any], arguments: Sequence[Any], extras: Extras) -> Any:
    wanted = extra_parameters(function, len(arguments))
    if unknown := [name for name in wanted if name not in extras]:
        raise UserError(f"{name_of(function)} asks for `{unknown[0]}`. This trainer offers: {', '.join(extras)}.")
    return function(*arguments, **{name: extras[name]() for name in wanted})
