"""Where an environment's episodes start: from the rows of a file, which it is given whole, or from seeds alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from classic.runtime.verdict import FEWEST_UNITS
from rlhf.config import DataConfig
from rlhf.data.cells import brief, is_blank
from rlhf.data.columns import Columns, listing
from rlhf.data.example import Example
from rlhf.data.shapes import RowReader
from rlhf.data.sources import Split
from rlhf.data.table import ExampleTable
from rlhf.data.tally import Tally


def read_starts(split: Split, config: DataConfig) -> ExampleTable:
    """Rows are held out by their prompts, as ever. Where those are absent or hardly differ, all of a row counts."""
    table = ExampleTable.of(_starts(split, config))
    if len(np.unique(table.prompt_keys)) >= FEWEST_UNITS:
        return table
    return replace(table, keys=ExampleTable.of(_without_prompt(each.place, each.columns) for each in table).keys)


def seeded_starts(name: str, count: int, config: DataConfig) -> ExampleTable:
    """Rows with nothing in them, for an environment that makes up its own starts."""
    places = (f"{name} {number}" for number in range(1, count + 1))
    return ExampleTable.of(_without_prompt(place, {}).with_suffix(config.prompt_suffix) for place in places)


def _starts(split: Split, config: DataConfig) -> Iterator[Example]:
    columns, count = Columns(config.columns), 0
    seen: dict[str, None] = {}
    for place, given in split.rows():
        try:
            if not isinstance(given, Mapping):
                raise UserError(f"a row should be an object with named columns, but this is {brief(given)}.")
            if all(map(is_blank, given.values())):
                continue
            example = _start(place, given, columns)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        count, seen = count + 1, seen | dict.fromkeys(given)
        yield example.with_suffix(config.prompt_suffix)
    if not count:
        raise UserError(f"{split.name} has no usable rows: it is empty.")
    note(f"{split.name}: {count:,} rows for the environment's reset, with the columns {listing(seen)}.")


def _start(place: str, given: Mapping[str, Any], columns: Columns) -> Example:
    renamed = dict(zip(columns.names(tuple(given)), given.values(), strict=True))
    row = dict(given) | renamed
    try:
        example = next(RowReader(renamed, place, "prompts", columns, Tally(), keep_all=True).examples())
    except UserError:
        if not is_blank(row.get("prompt")):
            raise
        return _without_prompt(place, row)
    return replace(example, columns=row, conversational=True)


def _without_prompt(place: str, row: dict[str, Any]) -> Example:
    identity = [{"role": "user", "content": json.dumps(row, default=str, skipkeys=True) if row else place}]
    system = (
        [{"role": "system", "content": row["system"]}] if row.get("system") and isinstance(row["system"], str) else []
    )
    return Example(place, system + identity, columns=row, conversational=True, has_prompt=False)
