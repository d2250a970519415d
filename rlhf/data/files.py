"""Rows from files as people save them. Cells are never reinterpreted: text stays the same text."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from classic.runtime.errors import UserError, first_line
from classic.runtime.logging.terminal import note
from rlhf.data.cells import MAX_ROW_CHARACTERS, brief
from rlhf.data.columns import Columns, listing
from rlhf.data.encoding import encoding_of
from rlhf.data.tools import without_arrow_padding

_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_CHUNK = 2**20
_ROWS_ABOVE_HEADER = 30
_JSON_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\ufeff?\s*\{[^{}\[\]]*"(data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)')

PlacedRows = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 3"


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def read_rows(path: Path, columns: Columns) -> PlacedRows:
    if (suffix := format_of(path)) is None:
        raise UserError(f"{path}: the name should end in {', '.join(_READERS)}, with or without .gz.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from _READERS[suffix](file, columns)  # type: ignore[arg-type]
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not text in one encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as {suffix}: {first_line(error)}") from None


def _as_text(file: IO[bytes]) -> io.TextIOWrapper:
    encoding = encoding_of(file.read(_CHUNK))
    file.seek(0)
    if not encoding.startswith("utf"):
        note(f"{file.name} is not Unicode, and is read as Windows-1252.")
    return io.TextIOWrapper(file, encoding)


def _json_rows(file: IO[bytes], _: Columns) -> PlacedRows:
    """Stream the values of JSON Lines, or the items of one JSON array, with the line that each starts on."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text = _as_text(file)
    buffer, in_array = text.read(_CHUNK), False
    wrapper = _WRAPPER.match(buffer) if ".jsonl" not in str(file.name).lower() else None
    at = wrapper.end() if wrapper else 0
    line = 1 + buffer.count("\n", 0, at)
    while True:
        start = _JSON_GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            if wrapper and not in_array:
                if re.search(r"\[\s*\{", buffer[at:] + text.read(_CHUNK)):
                    raise UserError(f"line {line}: a second list of rows follows. Give each list its own file.")
                return
            continue
        try:
            value, end = decode(buffer, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or "\n" not in buffer[error.pos :]
            if cut_short and len(buffer) - at > MAX_ROW_CHARACTERS:
                raise UserError(f"line {line}: {_TOO_LONG}.") from None
            if cut_short and (more := text.read(_CHUNK)):
                buffer, at = buffer[at:] + more, 0
                continue
            if at < len(buffer):
                found = brief(buffer[error.pos : error.pos + 30])
                raise UserError(f"line {line}: this is not valid JSON: {error.msg}, at {found}.") from None
            if in_array:
                raise UserError(f"line {line}: the file ends before its JSON array does.") from None
            return
        if end - at > MAX_ROW_CHARACTERS:
            raise UserError(f"line {line}: {_TOO_LONG}.")
        yield f"line {line}", value
        line, at = line + buffer.count("\n", at, end), end


def _delimited_rows(file: IO[bytes], columns: Columns) -> PlacedRows:
    text = _as_text(file)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = (line.lstrip("\ufeff") for line in iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""))
    top = list(islice(lines, _ROWS_ABOVE_HEADER))

    def names_found(delimiter: str) -> tuple[int, int]:
        """The separator is the one that turns some line into the best header."""
        splits = ([cell.strip(' "\n') for cell in line.split(delimiter)] for line in top)
        return max((_header_score(cells, columns) for cells in splits), default=(0, 0))

    delimiter = max("\t,;|" if ".tsv" in str(file.name).lower() else ",;\t|", key=names_found)
    header = next((line for line in top if any(map(columns.knows, line.split(delimiter)))), "")
    padded = f"{delimiter} " in header  # "a, b, c": the spaces belong to the separator
    reader = csv.reader(_bounded(chain(top, lines)), delimiter=delimiter, strict=True, skipinitialspace=padded)

    def records() -> Iterator[tuple[str, list[str]]]:
        line = 1
        try:
            for cells in reader:
                yield f"line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            advice = "Put a cell that has a quote in quotes, and double the quotes inside it"
            raise UserError(f"line {line}: {_TOO_LONG if 'limit' in str(error) else f'{error}. {advice}'}.") from None

    return _under_header(records(), columns)


def _bounded(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) >= MAX_ROW_CHARACTERS - 1:
            raise UserError(f"line {number}: {_TOO_LONG}.")
        yield line


def _sheet_rows(file: IO[bytes], columns: Columns) -> PlacedRows:
    import openpyxl
    from openpyxl.utils.escape import unescape

    def has_header(sheet: Any) -> bool:
        return any(any(map(columns.knows, row)) for row in islice(sheet.values, _ROWS_ABOVE_HEADER))

    def text_of(cell: object) -> str:
        # Excel writes a carriage return as _x000D_. Line ends become newlines, as they do in a CSV file.
        return unescape(str(cell)).replace("\r\n", "\n").replace("\r", "\n")

    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    with_data = list(filter(has_header, sheets)) or sheets[:1]
    if len(with_data) > 1:
        titles = listing(sheet.title for sheet in with_data)
        raise UserError(f"sheets {titles}: each holds data. Save the one that you want as its own file.")
    records = (
        (f"row {number}", ["" if cell is None else text_of(cell) for cell in cells])
        for number, cells in enumerate(with_data[0].values, 1)
    )
    return _under_header(records, columns)


def _header_score(cells: Sequence[str], columns: Columns) -> tuple[int, int]:
    known = sum(map(columns.knows, cells))
    return known, len(cells) if known else 0


def _under_header(records: Iterator[tuple[str, list[str]]], columns: Columns) -> PlacedRows:
    """Find the header below any titles, and pair the cells of later rows with its names."""
    filled = ((place, cells) for place, cells in records if any(map(str.strip, cells)))
    if not (top := list(islice(filled, _ROWS_ABOVE_HEADER))):
        return
    known = [_header_score(cells, columns)[0] for _, cells in top]
    header_place, header = top[at := known.index(max(known))]
    # A header that we know only in part may lie above a row whose cells happen to be names that we know.
    if known[at] < 2 and sum(map(bool, top[0][1])) >= max(2, sum(map(bool, header))):
        header_place, header = top[at := 0]
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{header_place}: two columns are named {repeated[0]!r}. Rename or remove one.")
    named = max(index for index, name in enumerate(names) if name) + 1
    unnamed = [index for index in range(named) if not names[index]]
    for place, cells in chain(top[at + 1 :], filled):
        for index in [index for index in unnamed if "".join(cells[index : index + 1]).strip()] if unnamed else ():
            note(f"Column {index + 1} has no name on {header_place}, so it is not read.")
            unnamed.remove(index)
        if any(map(str.strip, cells[named:])):
            raise UserError(
                f"{place}: this row has more cells than the header on {header_place} has names "
                f"({listing(names[:named])}). Put quotes around a cell that holds the separator."
            )
        if cells != header:  # files joined end to end repeat it
            yield (
                place,
                {name: cell for name, cell in zip(names, chain(cells, [""] * named), strict=False) if name},
            )


def _parquet_rows(file: IO[bytes], _: Columns) -> PlacedRows:
    from pyarrow import parquet

    batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    return ((f"row {number}", without_arrow_padding(row)) for number, row in enumerate(rows, 1))


def _text_rows(file: IO[bytes], _: Columns) -> PlacedRows:
    """A row for each line, as `datasets` reads plain text."""
    text = _as_text(file)
    lines = _bounded(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""))
    return (
        (f"line {number}", {"text": line.strip("\ufeff\n")}) for number, line in enumerate(lines, 1) if line.strip()
    )


_READERS = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _delimited_rows,
    ".tsv": _delimited_rows,
    ".xlsx": _sheet_rows,
    ".parquet": _parquet_rows,
    ".txt": _text_rows,
}
