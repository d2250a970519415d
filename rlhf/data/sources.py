"""Where rows come from: a file, a folder of splits, a data set on the Hub, or objects in memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classic.runtime.errors import UserError, first_line
from rlhf.data.columns import Columns, listing
from rlhf.data.example import Kind
from rlhf.data.files import format_of, read_rows

DataSource = str | Path | Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]]

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*(/[\w.-]+)?)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
_TEST_NAMES = ("test", "validation", "valid", "val", "dev", "eval")
# Data sets such as UltraFeedback have a split for each stage.
_SPLIT_SUFFIXES = {"pairs": "_prefs", "completions": "_sft", "prompts": "_gen", None: "_prefs"}


@dataclass(frozen=True)
class Split:
    name: str
    rows: Callable[[], Iterator[tuple[str, Any]]]
    """Yields each row with its place, such as "train.csv, line 3"."""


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
    if train or test:
        return train, test
    if len(splits) != 1:
        raise UserError(
            f"{flag} has no train or test split, but has: {listing(splits)}. "
            "Give one file, or for a Hub data set write ID@SPLIT."
        )
    return next(iter(splits.values())), None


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

    shards: dict[str, list[Path]] = {}
    for path in sorted([*folder.iterdir(), *folder.glob("data/*")]):
        if path.is_file() and format_of(path) and not path.name.startswith((".", "~$")):
            stem = path.name.lower().partition(".")[0]
            shards.setdefault(re.sub(r"[-_]\d+(-of-\d+.*)?$", "", stem), []).append(path)
    for name, paths in shards.items():
        # Beside train.jsonl, train_1000.jsonl is something else and not a shard.
        paths[:] = [path for path in paths if path.name.lower().partition(".")[0] == name] or paths
        if len({"".join(path.suffixes[-2:]) for path in paths}) > 1:
            raise UserError(f"{folder} has {listing(path.name for path in paths)}. Keep one, or give one file.")
    return {name: _files(" + ".join(map(str, paths)), paths, columns) for name, paths in shards.items()}


def _files(name: str, paths: Sequence[Path], columns: Columns) -> Split:
    return Split(name, lambda: ((f"{path}, {place}", row) for path in paths for place, row in read_rows(path, columns)))


def _in_memory(name: str, rows: Iterable[Any]) -> Split:
    return Split(name, lambda: ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1)))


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
