"""Where rows come from: a file, a folder of splits, a data set on the Hub, or objects in memory."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from classic.runtime.errors import UserError, first_line
from classic.runtime.logging.terminal import note
from rlhf.data.columns import Columns, listing
from rlhf.data.example import Kind
from rlhf.data.files import format_of, read_rows
from rlhf.data.tools import without_arrow_padding

DataSource = str | Path | Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]]

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*(/[\w.-]+)?)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
_TEST_NAMES = ("test", "validation", "valid", "val", "dev", "eval")
# Data sets such as UltraFeedback have a split for each stage.
_SPLIT_SUFFIXES = {"pairs": "_prefs", "completions": "_sft", "prompts": "_gen", "starts": "_gen", None: "_prefs"}
# distil labs' data sets keep the tools and the system prompt that all their rows share in a file of this name.
_JOB_FILE = "job_description.json"


@dataclass(frozen=True)
class Split:
    name: str
    rows: Callable[[], Iterator[tuple[str, Any]]]
    """Yields each row with its place, such as "train.csv, line 3"."""
    passed_over: tuple[str, ...] = ()
    """Files with names like its own that are not part of it."""


def find_splits(
    source: DataSource, kind: Kind | None, columns: Columns, flag: str
) -> tuple[Split | None, Split | None]:
    """The training and the test split. A source with just one, by any other name, is all training data."""
    if isinstance(source, str | Path):
        splits = _named(str(source), columns, flag)
    elif isinstance(source, Mapping):
        splits = {name: _in_memory(f"{flag.lstrip('-')}[{name!r}]", rows) for name, rows in source.items()}
    else:
        splits = {"train": _in_memory(flag.lstrip("-"), source)}

    def first(*choices: str) -> Split | None:
        options = (choice + suffix for choice in choices for suffix in ("", _SPLIT_SUFFIXES[kind]))
        return next((splits[name] for name in options if name in splits), None)

    train, test = first("train"), first(*_TEST_NAMES)
    if not (train or test):
        if len(splits) != 1:
            raise UserError(
                f"{flag} has no train or test split, but has: {listing(splits)}. "
                "Give one file, or for a Hub data set write ID@SPLIT."
            )
        train = next(iter(splits.values()))
    unread = [split.name for split in splits.values() if split not in (train, test)]
    if unread := unread + [name for split in splits.values() for name in split.passed_over]:
        note(f"Not read, as neither the training nor the test split: {', '.join(unread)}.")
    return train, test


def _named(name: str, columns: Columns, flag: str) -> dict[str, Split]:
    if not name:
        raise UserError(f"Give {flag}: a file, a folder with train.* and test.*, or a Hub id.")
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder(path, columns)
    if path.exists():
        return {"train": _files(name, [path], columns)}
    hub = _HUB_ID.fullmatch(name)
    if hub is None or format_of(path) or (len(path.parts) > 1 and path.parent.is_dir()):
        raise UserError(f"{flag} {name}: there is no such file or folder.")
    return _hub(hub["id"], hub["config"], hub["split"], flag)


def _folder(folder: Path, columns: Columns) -> dict[str, Split]:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        import datasets

        saved = datasets.load_from_disk(str(folder))
        found = saved if isinstance(saved, Mapping) else {"train": saved}
        return {name: _in_memory(f"{folder} ({name})", rows) for name, rows in found.items()}

    files = [
        path
        for path in sorted([*folder.iterdir(), *folder.glob("data/*")])
        if path.is_file() and format_of(path) and not path.name.startswith((".", "~$")) and path.name != _JOB_FILE
    ]
    # Beside files of another format, a .txt file is a note or a licence.
    shards: dict[str, list[Path]] = {}
    for path in [path for path in files if format_of(path) != ".txt"] or files:
        stem = path.name.lower().partition(".")[0]
        shards.setdefault(re.sub(r"[-_]\d+(-of-\d+.*)?$", "", stem), []).append(path)
    splits = {}
    for name, alike in shards.items():
        # Beside train.jsonl, train_1000.jsonl is something else and not a shard.
        paths = [path for path in alike if path.name.lower().partition(".")[0] == name] or alike
        if len({"".join(path.suffixes[-2:]) for path in paths}) > 1:
            raise UserError(f"{folder} has {listing(path.name for path in paths)}. Keep one, or give one file.")
        passed_over = tuple(str(path) for path in alike if path not in paths)
        splits[name] = replace(_files(" + ".join(map(str, paths)), paths, columns), passed_over=passed_over)
    return splits


def _files(name: str, paths: Sequence[Path], columns: Columns) -> Split:
    def rows() -> Iterator[tuple[str, Any]]:
        shared = _shared_columns(paths[0].with_name(_JOB_FILE))
        for path in paths:
            for place, row in read_rows(path, columns):
                is_of_job = shared and isinstance(row, dict) and "question" in row
                yield f"{path}, {place}", shared | row if is_of_job else row

    return Split(name, rows)


def _shared_columns(job_file: Path) -> dict[str, Any]:
    if not job_file.is_file():
        return {}
    try:
        job = json.loads(job_file.read_bytes())
    except ValueError as error:
        raise UserError(f"{job_file} is not valid JSON: {first_line(error)}") from None
    if not isinstance(job, dict) or "tools" not in job:
        return {}
    note(f"The tools and the system prompt of rows with a 'question' come from {job_file}.")
    return {"system": job.get("task_description"), "tools": job["tools"]}


def _in_memory(name: str, given: Iterable[Any]) -> Split:
    def rows() -> Iterator[tuple[str, Any]]:
        is_arrow = hasattr(given, "features")  # a `datasets.Dataset`
        for number, row in enumerate(given, 1):
            yield f"{name}, row {number}", without_arrow_padding(row) if is_arrow else row

    return Split(name, rows)


def _hub(name: str, config: str | None, split: str | None, flag: str) -> dict[str, Split]:
    import datasets

    try:
        if config is None and "main" in datasets.get_dataset_config_names(name):
            config = "main"
        loaded = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the Hub client raises many kinds, and all mean the same here
        raise UserError(
            f"{name!r} is no file or folder here, and cannot be fetched from the Hugging Face Hub: "
            f"{first_line(error)}\nCheck the name (ID, ID:CONFIG or ID:CONFIG@SPLIT) and your connection, "
            f"or give {flag} a local file, or a folder with train.* and test.*."
        ) from error
    found = {"train": loaded} if split else loaded
    return {key: _in_memory(f"{name} ({split or key})", rows) for key, rows in found.items()}
