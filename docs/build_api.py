"""python docs/build_api.py: write api.md from the docstrings. A test checks that it is up to date."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import classic
import classic.config
import rlhf
import rlhf.config
import rlhf.training
from classic.runtime.config import RunConfig, Settings
from classic.runtime.help import descriptions
from classic.runtime.run.trainer import Run
from rlhf.model.network import Network
from rlhf.types import Completion, Episode, Trajectory

INTRODUCTION = """\
# API reference

`python docs/build_api.py` builds this page from the docstrings. A setting's flag is its name with dashes, so
`lora_rank` is `--lora-rank`. `classic train ALGO --help` lists the settings of each `classic` algorithm.
"""


def function_entry(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    call = f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"
    return f"- **`{call}`** {' '.join((inspect.getdoc(function) or '').split())}".rstrip()


def settings_entry(settings: type[Settings]) -> Iterator[str]:
    bases = [f"`{base.__name__}`" for base in settings.__bases__ if base is not Settings]
    yield f"\n### {settings.__name__}\n\n{settings.__doc__}" + (f" It adds to {', '.join(bases)}." if bases else "")
    described, own = descriptions(settings), inspect.get_annotations(settings)
    if fields := [field for field in dataclasses.fields(settings) if field.name in own]:
        yield "\n| Setting | Default | Meaning |\n|---|---|---|"
        yield from (f"| `{field.name}` | `{field.default!r}` | {described[field.name]} |" for field in fields)


def class_entry(kind: Any) -> Iterator[str]:
    yield f"\n### {kind.__name__}\n\n{inspect.getdoc(kind)}\n"
    fields = descriptions(kind) if dataclasses.is_dataclass(kind) else {}  # type: ignore[arg-type]
    yield from (f"- **`{name}`** {text}".rstrip() for name, text in fields.items())
    for name in (name for name in vars(kind) if not name.startswith("_")):
        if inspect.isroutine(member := getattr(kind, name)) and not hasattr(vars(kind)[name], "attrname"):
            yield from [function_entry(name, member)] if member.__doc__ and name not in fields else []
        elif name not in fields and hasattr(member, "__get__"):
            yield f"- **`{name}`** {member.__doc__ or ''}".rstrip()


def page() -> Iterator[str]:
    yield INTRODUCTION
    for package in (rlhf, classic):
        yield f"## Functions of `{package.__name__}`\n"
        members = {name: getattr(package, name) for name in package.__all__}
        yield from (function_entry(name, each) for name, each in members.items() if inspect.isfunction(each))
        yield ""
    yield (
        "The trainers' `inputs` are "
        + ", ".join(f"`{name}`" for name in rlhf.training.trainer.Inputs.__annotations__)
        + "."
    )
    yield "\n## Settings"
    configs = [getattr(rlhf.config, name) for name in rlhf.config.__all__ if re.search("Config$", name)]
    for settings in (RunConfig, *configs, rlhf.ReportConfig):
        yield from settings_entry(settings)
    yield "\n## Results, and the parts of a trainer"
    parts = rlhf.training
    yield "\nA trainer's `self.network` has these methods, which take `batch.sequences`:\n"
    yield from (function_entry(name, getattr(Network, name)) for name in ("logprobs", "entropy", "states"))
    for kind in (
        Run,
        Trajectory,
        Completion,
        Episode,
        parts.Batch,
        parts.Engine,
        parts.OnlineTrainer,
        parts.OfflineTrainer,
        parts.PairTrainer,
    ):
        yield from class_entry(kind)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text("\n".join(page()) + "\n", "utf-8")
