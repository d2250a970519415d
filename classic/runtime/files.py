"""Writes that a crash cannot leave half done."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder written there to `path` once it is whole."""
    scratch = path.with_name(f".{path.name}.partial")
    remove(scratch)
    try:
        yield scratch
        for written in (scratch, *scratch.rglob("*")):
            if written.is_file():
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
        if path.is_dir():
            shutil.rmtree(path)
        scratch.replace(path)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def to_json(record: dict[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so such figures are written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in record.items()
    }
    return json.dumps(finite, indent=indent, default=str)


def write_json(path: Path, record: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(to_json(record, indent=2) + "\n")
