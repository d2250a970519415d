"""Writes that a crash cannot leave half done."""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from classic.runtime.errors import RunStopped, first_line


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a message."""
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error  # torch wraps the disk's error
        # safetensors and tokenizers only quote it.
        if isinstance(error, RunStopped) or not (isinstance(cause, OSError) or "(os error " in str(cause)):
            raise
        raise RunStopped(
            f"Could not write {path}: {getattr(cause, 'strerror', None) or first_line(cause or error)}. What was saved "
            "earlier is intact. Once there is room and permission to write, continue with --resume."
        ) from error


@contextmanager
def scratch_for(path: Path, *, contested: bool = False) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to. Whatever is left there is removed."""
    scratch = path.with_name(f".{path.name}{f'.{os.getpid()}' if contested else ''}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)
        try:
            yield scratch
        finally:
            remove(scratch)


@contextmanager
def replacing(path: Path, *, contested: bool = False) -> Iterator[Path]:
    """Yield a scratch path, and move the file written there to `path` once it is whole."""
    with scratch_for(path, contested=contested) as scratch:
        yield scratch
        sync(scratch)
        scratch.replace(path)


def checksum(path: Path, so_far: int = 0) -> int:
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            so_far = zlib.crc32(chunk, so_far)
    return so_far


def sync_all(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        sync(file)


def sync(path: Path) -> None:
    """Wait until a file is on the disk, so that it survives the machine going down."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def to_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so such metrics are written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in record.items()
    }
    return json.dumps(finite, indent=indent, default=str)


def plain(record: Mapping[str, Any]) -> dict[str, Any]:
    """As it would be read back from JSON."""
    return dict(json.loads(to_json(record)))


def write_json(path: Path, record: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(to_json(record, indent=2) + "\n")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a log, if there is one. A last line that is still being written is left out."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
