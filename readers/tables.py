"""Tables in csv and tsv: read as people and spreadsheets save them, and written so that text stays text."""

from __future__ import annotations

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import common
from common import UserError

TABLE_TYPES = (".csv", ".tsv")
FORMULA = r"'* *[=+\-@\t\r\n]"  # a spreadsheet would compute a cell that starts so


class Table:
    """The `header` and the `rows` under it, as text, all equally long. Titles and empty rows and columns are gone.

    A table without a header has its first row there. For one with several header rows, there is `read_rows`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = path
        found = read_rows(path)
        if not found:
            raise UserError(f"{path} is empty; give a table with a header")

        # A title has fewer cells than a row. pandas leaves the header of its index, the first column, empty.
        filled = {line: [i for i, cell in enumerate(row) if cell] for line, row in found.items()}
        usual = max(statistics.multimode(map(len, filled.values())))
        left = min(cells[0] for cells in filled.values())
        first = next(line for line, cells in filled.items() if len(cells) + (cells[0] == left + 1) >= usual)
        found = {line: row for line, row in found.items() if line == first or (line > first and row != found[first])}

        used = sorted({i for row in found.values() for i, cell in enumerate(row) if cell})
        for line, row in found.items():
            if any(row[len(found[first]) :]):
                raise UserError(f"{path}, line {line}: more cells than the header has; put quotes round such text")
        self.header, *self.rows = ([row[i] if i < len(row) else "" for i in used] for row in found.values())
        self.lines = list(found)[1:]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def find(self, *names: str) -> list[int]:
        """The columns that have one of these names, whatever the case, the spacing and a unit in brackets."""
        wanted = set(map(plain, names))
        return [i for i, name in enumerate(self.header) if plain(name) in wanted]

    def column(self, *names: str) -> int:
        """The one column that has one of these names."""
        found = self.find(*names)
        if len(found) != 1:
            raise UserError(f"{self.path} needs one column named {names[0]}, and has {self.header}; rename them")
        return found[0]

    def texts(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def numbers(self, column: int, start: int = 0) -> list[float]:
        """A column from row `start` on. An empty cell is NaN, and a comma is a decimal point if it can be no other."""
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in self.texts(column)[start:]]
        doubtful = r"[-+]?[1-9]\d{0,2},\d{3}"
        commas = (cell for row in self.rows for cell in row if re.fullmatch(r"[-+]?\d*,\d+", cell))
        marks = set("".join(cells)) & set(".,")
        if marks == {","} and any(not re.fullmatch(doubtful, cell) for cell in commas):
            cells = [cell.replace(",", ".") for cell in cells]

        values = []
        for row, cell in enumerate(cells, start):
            try:
                values.append(math.nan if cell in ("", "NA", "N/A", "#N/A") else float(cell))
            except ValueError:
                found = f"{self.header[column]} is {self.rows[row][column]!r}"
                raise UserError(f"{self.where(row)}: {found}; write a plain number, such as 1234.5") from None
        return values


def plain(name: str) -> str:
    return re.sub(r"[(\[].*[)\]]|[\W_]", "", name.casefold()) or name


def find_delimiter(text: str) -> str:
    """The one that cuts most of the first lines into equally many cells. A comma is last, as numbers have them too."""
    if stated := re.match(r'"?sep=(.)', text):  # Excel's
        return stated[1]
    lines = [line[:50_000] for line in text[:1_000_000].splitlines() if line.strip()][:50]

    def evenness(delimiter: str) -> int:
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    return max("\t;,|", key=evenness)


def read_rows(path: str | Path) -> dict[int, list[str]]:
    """The rows that are not empty, by the number of their line."""
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{path}: a workbook is not read; save its sheet as csv, in UTF-8")
    text = common.read_text(path).rstrip("\x1a")

    rows = {}
    line = 1
    try:
        delimiter = find_delimiter(text)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            cells = [re.sub(f"^'(?={FORMULA})", "", cell.strip().strip("\ufeff\u200b\0")) for cell in row]
            if any(cells) and not cells[0].startswith("sep="):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; check its quotes, or save it as csv again") from None
    return rows


def as_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    """Numbers stay numbers. Text that a spreadsheet would compute gets a leading ', which `Table` takes off."""
    file = io.StringIO()
    for row in rows:
        csv.writer(file).writerow(f"'{c}" if isinstance(c, str) and re.match(FORMULA, c) else c for c in row)

    # Without the byte-order mark, Excel assumes a local code page. A file's name can be any bytes.
    text = file.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    common.write_file(path, as_bytes(rows))
