"""From a source to tables of examples, with everything that was left out counted aloud."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.terminal import say
from rlhf.config import DataConfig, TrainConfig
from rlhf.data.columns import Columns, brief, listing
from rlhf.data.example import Example, Kind
from rlhf.data.messages import is_missing
from rlhf.data.shapes import examples_in, kind_of
from rlhf.data.sources import DataSource, Split, find_splits
from rlhf.data.table import Table


def read_examples(
    config: DataConfig, kind: Kind | None, data: DataSource | None = None, *, keep_all: bool = False
) -> Iterator[Example]:
    """Stream a source's training split, or its only one. With no `kind`, the first row decides."""
    columns = Columns(config.columns)
    train, test = find_splits(config.data if data is None else data, kind, columns, "--data")
    return _examples(train or test, kind, config, keep_all)  # type: ignore[arg-type]


def read_replies(config: DataConfig, data: DataSource | None = None) -> Table:
    """Rows to be scored. None is dropped, so that the scores line up with the file."""
    table = Table.of(read_examples(config, None, data, keep_all=True))
    if not table[0].replies:
        raise UserError(
            f"{table[0].place}: there is nothing to score. Expected a 'completion' column, or 'chosen' and "
            "'rejected'. Name yours with --columns completion=MY_COLUMN."
        )
    return table


def read_test_prompts(config: DataConfig, data: DataSource | None = None) -> tuple[Table, bool]:
    """A source's test split, or else its only one, and whether it was a test split."""
    train, test = find_splits(config.data if data is None else data, "prompts", Columns(config.columns), "--data")
    return Table.of(_examples(test or train, "prompts", config)), test is not None  # type: ignore[arg-type]


def load_tables(
    config: TrainConfig, kind: Kind, data: DataSource | None = None, eval_data: DataSource | None = None
) -> tuple[Table, Table]:
    """The training rows and the held-out ones."""
    columns = Columns(config.columns)
    train_split, test_split = find_splits(config.data if data is None else data, kind, columns, "--data")
    if train_split is None:
        raise UserError("--data has a test split, but no train split.")
    train = Table.of(_examples(train_split, kind, config))
    if config.eval_limit == 0:
        return train, Table.of([])

    eval_source = config.eval_data if eval_data is None else eval_data
    if eval_source is not None:
        only_split, test_split = find_splits(eval_source, kind, columns, "--eval-data")
        test_split = test_split or only_split
    if test_split is None:
        train, held_out = train.hold_out(config.eval_limit)
        say(f"There is no test split, so {len(held_out):,} rows are held out, by prompt.")
    else:
        held_out = Table.of(_examples(test_split, kind, config))
    held_out = held_out.select(slice(config.eval_limit))

    seen = np.isin(train.prompt_keys, held_out.prompt_keys)
    if seen.all():
        say("Every training prompt is also evaluated on, so the held-out figures are not held out.")
    elif seen.any():
        say(f"Left out of training: {seen.sum():,} rows whose prompt is among the held-out ones.")
        train = train.select(~seen)
    return train, held_out


def _examples(split: Split, kind: Kind | None, config: DataConfig, keep_all: bool = False) -> Iterator[Example]:
    columns = Columns(config.columns)
    dropped: Counter[str] = Counter()
    count, shape = 0, ""
    for place, given in split.rows():
        try:
            if not isinstance(given, Mapping):
                raise UserError(f"a row should be an object with named columns, but this is {brief(given)}.")
            if all(is_missing(cell) or (isinstance(cell, str) and not cell) for cell in given.values()):
                continue
            row = columns.rename(given)
            kind = kind or kind_of(row)
            for example in examples_in(row, kind, place, None if keep_all else dropped):
                if not shape:
                    shape = listing(name for name in row if name not in example.unread)
                    shape += f" (other columns: {listing(example.unread)})" if example.unread else ""
                count += 1
                yield example.with_suffix(config.prompt_suffix)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None

    losses = ", ".join(f"{number:,} {what}" for what, number in dropped.items())
    if not count:
        raise UserError(f"{split.name} has no usable rows" + (f": it holds {losses}." if losses else ": it is empty."))
    say(f"{split.name}: {count:,} {kind}, from the columns {shape}." + (f" Dropped {losses}." if losses else ""))
