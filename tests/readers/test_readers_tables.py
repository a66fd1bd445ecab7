"""readers/tables.py"""

import csv
import io
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import common
from readers import tables

ROWS = [["File Name", "label", "start (s)"], ["a, b.png", 'größe "x"', "1.5"], ["007", "x;y", ""], ["c", "d", "2.125"]]


def table_of(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return tables.Table("t.csv")


@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sets(st.sampled_from(["title", "blank rows", "empty columns", "commas", "header again", "sep"])),
)
def test_a_table_reads_the_same_however_it_is_saved(delimiter, ending, encoding, quoting, habits):
    rows = [[a, b, c.replace(".", ",") if "commas" in habits else c] for a, b, c in ROWS]
    if "header again" in habits:
        rows.insert(2, rows[0])
    if "title" in habits:
        rows = [["My labels"], ["exported", "today"], *rows]
    if "blank rows" in habits:
        rows = [[], *rows[:-1], ["", "", ""], rows[-1], []]
    if "empty columns" in habits:
        rows = [["", *row, ""] for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(rows)

    table = table_of(f"sep={delimiter}{ending}" * ("sep" in habits) + text.getvalue(), encoding)
    assert table.header == ROWS[0]
    assert table.texts(table.column("file_name")) == ["a, b.png", "007", "c"]
    assert table.texts(table.column("class", "LABEL")) == ['größe "x"', "x;y", "d"]
    assert table.numbers(table.column("start")) == pytest.approx([1.5, math.nan, 2.125], nan_ok=True)


def test_the_empty_header_of_an_index_is_no_title():
    table = table_of(",file,label\n0,a,x\n1,b,y\n")
    assert (table.header, table.rows) == (["", "file", "label"], [["0", "a", "x"], ["1", "b", "y"]])
    assert table_of(",label\na,x\nb,y\n").header == ["", "label"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "t.csv is empty"),
        ("a;x\nb;1,234\n", "line 2: x is '1,234'"),
        ("a,x\n\nb,five\n", "line 3: x is 'five'"),
        ("a,x\nb,1\nc,2,5\nd,3\n", "line 3: more cells"),
        ('a,x\n"b,1\nc,2\n', "line 2"),
        ("a,y\nb,1\n", "named x"),
        ("X,x\n1,1\n", "named x"),
    ],
)
def test_what_is_doubtful_is_named(text, message):
    with pytest.raises(common.UserError, match=message):
        table = table_of(text)
        table.numbers(table.column("x"))


@given(st.lists(st.text("=+-@'\",;aü\n ", min_size=1).map(lambda text: text.strip() or "a"), min_size=1, max_size=5))
def test_written_text_is_no_formula_and_comes_back(texts):
    tables.write_table(Path("t.csv"), [["name", "value"], *([text, -1.5] for text in texts)])
    with open("t.csv", encoding="utf-8-sig", newline="") as file:
        assert all(name[0] not in "=+-@" and value in ("value", "-1.5") for name, value in csv.reader(file))
    assert tables.Table("t.csv").texts(0) == texts
