"""--help, by topic. Each setting is described by the docstring under its field."""

import argparse
import ast
import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from classic.runtime.config import Settings, flag


def descriptions(settings: type[Settings]) -> dict[str, str]:
    """Of every field. One that only changes a default keeps its base class's description."""
    found: dict[str, str] = {}
    for each in reversed(settings.__mro__):
        with suppress(OSError, TypeError):  # A class that was typed into a console has no source.
            found |= _docstrings_in(inspect.getfile(each)).get(each.__name__, {})
    return {field.name: " ".join(found.get(field.name, "").split()) for field in dataclasses.fields(settings)}


@cache
def _docstrings_in(file: str) -> dict[str, dict[str, str]]:
    with open(file, "rb") as source:  # noqa: PTH123
        classes = [node for node in ast.walk(ast.parse(source.read())) if isinstance(node, ast.ClassDef)]
    return {
        each.name: {
            ast.unparse(field.target): below.value.value
            for field, below in pairwise(each.body)
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
            if isinstance(below.value, ast.Constant) and isinstance(below.value.value, str)
        }
        for each in classes
    }


def help_text(settings: type[Settings], defaults: Mapping[str, Any], prog: str | None) -> str:
    parser = argparse.ArgumentParser(prog, "%(prog)s [FLAGS]", settings.__doc__)
    parser.add_argument("--config", metavar="FILE", help="Read settings from JSON, such as a run's config.json.")
    groups = {topic: parser.add_argument_group(topic) for topic in (*settings.topics, "other settings")}
    topic_of = {name: topic for topic, names in settings.topics.items() for name in names.split()}
    described = descriptions(settings)
    for field in dataclasses.fields(settings):
        default = defaults.get(field.name, field.default)
        shown = " ".join(map(str, default)) if isinstance(default, tuple | list) else default
        text = described[field.name] + ("" if shown in (None, "") else f" (default: {shown})")
        group = groups[topic_of.get(field.name, "other settings")]
        group.add_argument(flag(field.name), help=text.replace("%", "%%"), **_shape_of(field.type))
    return parser.format_help()


def _shape_of(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is tuple:
        return _shape_of(get_args(kind)[0]) | {"nargs": "*"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_args(kind):  # It is annotated with limits, or optional.
        return {"choices": (True, False)} if get_args(kind)[0] is bool else _shape_of(get_args(kind)[0])
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
