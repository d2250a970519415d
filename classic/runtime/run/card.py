"""The model card that goes with an export."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from classic.runtime.config import GIVEN, settings_as_used
from classic.runtime.logging.terminal import number

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SOURCES = {"model": "Base model", "data": "Data", "reward": "Reward", "judge": "Judge", "env": "Environment"}
_PLACES = (*_SOURCES, "eval_data", "policy")


def model_card(record: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    """Markdown, from the contents of config.json and summary.json."""
    used = settings_as_used(record)
    settings = {name: _public(value) if name in _PLACES else value for name, value in used.items()}
    setup = {name: value for name, value in record["setup"].items() if not name.startswith(GIVEN)}
    about: dict[str, Any] = {"tags": ["tandem-rl", record["command"].split()[-1]]}
    if "model" in record:
        about["library_name"] = "transformers"
        if _HUB_ID.fullmatch(used["model"]) and not Path(used["model"]).exists():
            about["base_model"] = used["model"]
    loader = jinja2.PackageLoader("classic.runtime", "run")
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters |= {"code": _code, "json": json.dumps, "number": number}
    everything = settings | {"setup": setup, "versions": record["versions"]}
    return templates.get_template("card.md.jinja").render(
        about=about,
        command=record["command"],
        summary=summary,
        sources=_SOURCES,
        settings=settings,
        everything=everything,
    )


def _public(setting: Any) -> Any:
    """Cards get uploaded, so of a full path they keep only the name."""
    if isinstance(setting, list):
        return [_public(each) for each in setting]
    is_path = isinstance(setting, str) and (setting.startswith("~") or Path(setting).is_absolute())
    return Path(setting).name if is_path else setting


def _code(value: str | list[str]) -> str:
    """In backticks, where Markdown and HTML are only text."""
    text = value if isinstance(value, str) else ", ".join(value)
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"
