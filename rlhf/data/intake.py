"""From a source to tables of examples, with a report of everything that was left out."""

from collections.abc import Iterator, Mapping

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from rlhf.config import DataConfig
from rlhf.data.cells import NotSkippable, brief, is_blank
from rlhf.data.columns import Columns, listing
from rlhf.data.example import Example, Kind
from rlhf.data.layouts import usual_rows
from rlhf.data.shapes import RowReader, kind_of
from rlhf.data.sources import DataSource, Split, find_splits
from rlhf.data.starts import read_starts
from rlhf.data.table import ExampleTable
from rlhf.data.tally import Tally

# With this many unusable rows and no usable one, the rest of a large file is not worth reading.
_HOPELESS_ROWS = 1000


def read_examples(
    config: DataConfig, kind: Kind | None, data: DataSource | None = None, *, keep_all: bool = False
) -> Iterator[Example]:
    """Stream a source's training split, or its only one. With no `kind`, the first row decides."""
    columns = Columns(config.columns)
    train, test = find_splits(config.data if data is None else data, kind, columns, "--data")
    return _examples(train or test, kind, config, keep_all)  # type: ignore[arg-type]


def read_replies(config: DataConfig, data: DataSource | None = None) -> ExampleTable:
    """Rows to be scored. None is dropped, so that the scores line up with the file."""
    table = ExampleTable.of(read_examples(config, None, data, keep_all=True))
    if not table[0].replies:
        raise UserError(
            f"{table[0].place}: there is nothing to score. Expected a 'completion' column, or 'chosen' and "
            "'rejected'. Name yours with --columns completion=MY_COLUMN."
        )
    return table


def read_test_rows(config: DataConfig, kind: Kind, data: DataSource | None = None) -> ExampleTable:
    """A source's test split, or else its only one."""
    train, test = find_splits(config.data if data is None else data, kind, Columns(config.columns), "--data")
    return read_table(test or train, kind, config)  # type: ignore[arg-type]


def read_table(split: Split, kind: Kind, config: DataConfig) -> ExampleTable:
    return read_starts(split, config) if kind == "starts" else ExampleTable.of(_examples(split, kind, config))


def _examples(split: Split, kind: Kind | None, config: DataConfig, keep_all: bool = False) -> Iterator[Example]:
    """With `keep_all`, no row is dropped or skipped, so an unusable one is an error."""
    columns, tally, usage = Columns(config.columns), Tally(), _ColumnUsage()
    rows = count = 0
    first_pair: Example | None = None
    for place, given in split.rows():
        if (has_columns := isinstance(given, Mapping)) and all(map(is_blank, given.values())):
            continue
        rows += 1
        try:
            if not has_columns:
                raise UserError(f"a row should be an object with named columns, but this is {brief(given)}.")
            names = columns.names(spelled := tuple(given))
            found: list[Example] = []
            renamed = dict(given) if names == spelled else dict(zip(names, given.values(), strict=True))
            for row in usual_rows(renamed, kind, tally):
                row_kind = kind or kind_of(row)
                found += RowReader(row, place, row_kind, columns, tally, keep_all).examples()
                kind = row_kind
            if kind == "pairs" and found:
                _check_prompts_are_alike(first_pair := first_pair or found[0], found[0])
        except UserError as error:
            if keep_all or isinstance(error, NotSkippable):
                raise UserError(f"{place}: {error}") from None
            tally.add_unusable(f"{place}: {error}")
            if tally.unusable == rows == _HOPELESS_ROWS:
                break
            continue
        for example in found:
            if names != spelled and (kind == "prompts" or keep_all):  # Reward functions get the user's names too.
                example.columns.update({name: cell for name, cell in given.items() if name not in names})
            usage.add(names, example)
            yield example.with_suffix(config.prompt_suffix)
        count += len(found)

    tally.refuse_if_many_unusable(rows)
    if not count:
        reason = f"it holds {tally.losses()}" if tally.dropped else "it is empty"
        raise UserError(f"{split.name} has no usable rows: {reason}.")
    note(" ".join([f"{split.name}: {count:,} {kind}, {usage}", *tally.sentences()]))


def _check_prompts_are_alike(first: Example, later: Example) -> None:
    """Pairs may go without prompts, but where some have one, a missing one is a mistake."""
    if first.is_running_text and not later.is_running_text:
        raise NotSkippable(f"this row has a prompt, but {first.place} has none.")
    if later.is_running_text and not first.is_running_text:
        raise UserError("this row has no prompt, but earlier rows have one.")


class _ColumnUsage:
    """Which columns gave something to any example, and which gave nothing. Rows may differ in what they have."""

    def __init__(self) -> None:
        self.layouts: dict[tuple[tuple[str, ...], tuple[str, ...]], None] = {}
        self.message_fields: dict[str, None] = {}

    def add(self, names: tuple[str, ...], example: Example) -> None:
        self.layouts[names, example.unread] = None
        for messages in (example.prompt, *example.replies):
            for message in messages:
                if len(message) > 2:
                    self.message_fields.update(dict.fromkeys(message))

    def __str__(self) -> str:
        used = {name: None for names, unread in self.layouts for name in names if name not in unread}
        others = {name: None for _, unread in self.layouts for name in unread}
        text = f"from the columns {listing(used)}" + (f" (other columns: {listing(others)})." if others else ".")
        fields = [name for name in self.message_fields if name not in ("role", "content", "weight")]
        return text + (f" Messages also have {listing(fields)}, for the chat template." if fields else "")
