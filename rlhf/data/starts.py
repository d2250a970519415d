"""Where an environment's episodes start: from the rows of a file, which it is given whole, or from seeds alone."""

import json
from collections.abc import Iterator, Mapping

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from rlhf.config import DataConfig
from rlhf.data.cells import as_text, brief, is_blank
from rlhf.data.columns import Columns, listing
from rlhf.data.example import Example
from rlhf.data.messages import as_messages
from rlhf.data.sources import Split
from rlhf.data.table import ExampleTable


def starts_in(split: Split, config: DataConfig) -> Iterator[Example]:
    """A row needs no prompt. One that has none goes by all of its cells, when rows are held out."""
    columns, count = Columns(config.columns), 0
    seen: dict[str, None] = {}
    for place, given in split.rows():
        try:
            if not isinstance(given, Mapping):
                raise UserError(f"a row should be an object with named columns, but this is {brief(given)}.")
            if all(map(is_blank, given.values())):
                continue
            row = dict(given) | dict(zip(columns.names(tuple(given)), given.values(), strict=True))
            if is_blank(cell := row.get("prompt")):
                cell = json.dumps(row, default=str, skipkeys=True)
            messages = as_messages(cell, "prompt") or [{"role": "user", "content": as_text(cell, "prompt")}]
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        count, seen = count + 1, seen | dict.fromkeys(given)
        yield Example(place, messages, columns=row, conversational=True).with_suffix(config.prompt_suffix)
    if not count:
        raise UserError(f"{split.name} has no usable rows: it is empty.")
    note(f"{split.name}: {count:,} rows for the environment's reset, with the columns {listing(seen)}.")


def seeded_starts(name: str, count: int, config: DataConfig) -> ExampleTable:
    """Rows with nothing in them, for an environment that makes up its own starts."""
    places = (f"{name} {number}" for number in range(1, count + 1))
    examples = (Example(place, [{"role": "user", "content": place}], conversational=True) for place in places)
    return ExampleTable.of(each.with_suffix(config.prompt_suffix) for each in examples)
