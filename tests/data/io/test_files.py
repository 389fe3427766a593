"""Every way of saving a table gives the table."""

import csv
import datetime
import gzip
import io
import json
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paddle_trainers.data.io import json_rows
from paddle_trainers.data.io.fields import as_text
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import MAX_NESTING, MAX_ROW_CHARACTERS, BadRows, ReadOptions, RowError
from paddle_trainers.errors import UserError

WESTERN = [("Où est le café, Zoë?", "007"), ('Say "hi"; it’s €5', "NA"), ("two\nlines", "1.50")]
CHINESE = [("今天天气怎么样？", "今天天气很好，适合出门。"), ("请翻译这句话", "是")]


def delimited(rows, delimiter=",", header=("src", "tgt"), above=()):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([*above, header, *rows])
    return text.getvalue()


def objects(rows):
    return [{"src": src, "tgt": tgt} for src, tgt in rows]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    return book


def saved(book):
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()


def parquet(rows):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), stream)
    return stream.getvalue()


def parquet_of_nulls(rows):
    stream = io.BytesIO()
    pq.write_table(pa.table({"src": pa.nulls(rows)}), stream)
    return stream.getvalue()


TEXTS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in objects(rows)),
    "array": lambda rows: json.dumps(objects(rows), ensure_ascii=False),
    "indented": lambda rows: "// export\n" + json.dumps(objects(rows), ensure_ascii=False, indent=2),
    "wrapped": lambda rows: json.dumps({"version": 1, "data": objects(rows), "n": 2}, ensure_ascii=False, indent=1),
    "joined": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in objects(rows)),
    "csv": delimited,
    "tsv": lambda rows: delimited(rows, "\t"),
    "semicolons": lambda rows: delimited(rows, ";"),
    "title": lambda rows: delimited(rows, above=[("Export of May, final", ""), ("", ""), ()]),
    "header case": lambda rows: delimited(rows, header=(" SRC", "Tgt ")),
    "blank rows": lambda rows: delimited([rows[0], (), ("", ""), ("src", "tgt"), *rows[1:], ("", "")]),
    "index": lambda rows: delimited([(n, *row) for n, row in enumerate(rows)], header=("", "src", "tgt")),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows", bad=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        records = read_records(tmp_path / name, ("src", "tgt"), ReadOptions(**options), bad)
        return [record.fields for record in records]

    return read


@pytest.mark.parametrize("form", TEXTS)
def test_text_formats_in_every_encoding_are_told_by_content(read, form):
    unicode = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    for rows, encodings in ((WESTERN, [*unicode, "windows-1252"]), (CHINESE, [*unicode, "gb18030"])):
        for encoding in encodings:
            for newline in ("\n", "\r\n"):
                content = TEXTS[form](rows).replace("\n", newline).encode(encoding)
                assert read(content) == read(gzip.compress(content)) == objects(rows), (encoding, newline)


def test_binary_formats_are_told_by_content(read):
    book = workbook(notes=[["Read me"]], rows=[["Export"], [], ["Src", " TGT"], *WESTERN, [None, None]])
    for content in (saved(book), parquet(objects(WESTERN))):
        assert read(content, "rows.json") == read(gzip.compress(content)) == objects(WESTERN)


def test_random_cells_survive_every_text_format(read, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    rng = random.Random(0)
    pieces = [*'ab ,;|"\\\n{}[]#', "é", "天", "\u2028", "😀", "//"]
    for _ in range(30):
        rows = [["x" + "".join(rng.choices(pieces, k=rng.randrange(9))) for _ in "st"] for _ in range(4)]
        for form, write in TEXTS.items():
            assert read(write(rows)) == objects(rows), form


def test_numbers_keep_their_spelling(read):
    rows = read('{"tgt": 1.50}\n{"tgt": 12}\n{"tgt": 1e3}\n{"tgt": true}')
    assert [as_text(row["tgt"], "tgt") for row in rows] == ["1.50", "12", "1e3", "true"]


def test_cells_read_as_the_spreadsheet_shows_them(read):
    values = [7, 0.1 + 0.2, 0.25, 1.5, 3.0, datetime.datetime(2024, 1, 2), "#N/A"]
    book = workbook(rows=[["src", "tgt"], *(["x", value] for value in values)])
    for cell, form in {"B2": "000", "B4": "0%", "B5": "0.00"}.items():
        book["rows"][cell].number_format = form
    *cells, error = [row["tgt"] for row in read(saved(book))]
    assert cells == ["007", "0.3", "25%", "1.50", "3", "2024-01-02"]
    with pytest.raises(RowError, match="spreadsheet error #N/A"):
        as_text(error, "tgt")


def test_one_column_beside_an_index_keeps_its_header(read):
    assert read(",src\n0,a\n1,b\n", "rows.csv") == [{"src": "a"}, {"src": "b"}]


def test_a_closing_row_of_totals_is_named(read, capsys):
    read("src,tgt\nTotal,3\nb,1\n")
    assert capsys.readouterr().err == ""
    assert len(read('src,tgt\na,1200\nb,1\nTotal:,"$1,201"\n,\n')) == 3
    assert "line 4 looks like a row of totals" in capsys.readouterr().err


def test_tsv_without_quoting_keeps_its_quotes(read):
    rows = [('"Hi" she said', "a"), ('"open', "b"), ("c", "d")]
    assert read("src\ttgt\n" + "".join(f"{src}\t{tgt}\n" for src, tgt in rows)) == objects(rows)


def test_prose_is_plain_text(read):
    lines = ["[1] Well, it rained.", "Then, at noon it stopped.", "Text, they said."]
    assert read("\n\n".join(lines), "book.txt") == [{"text": line} for line in lines]


def test_a_workbook_with_two_tables_names_the_setting_that_decides(read):
    content = saved(workbook(a=[["src", "tgt"], ["1", "2"]], b=[["src", "tgt"], ["3", "4"]]))
    with pytest.raises(UserError, match="'a', 'b'.*data_sheet"):
        read(content)
    assert read(content, sheet="b") == objects([("3", "4")])


def test_a_table_of_unknown_columns_is_not_trained_as_prose(read):
    with pytest.raises(UserError, match="'question', 'answer'.*data_format"):
        read("question\tanswer\na\tb\n", "rows.txt")
    with pytest.raises(UserError, match="'The question', 'The answer'"):
        read('The question,The answer\n"Well, why?",So\n', "rows.txt")
    assert read("question\tanswer\na\tb\n", "rows.txt", format="text")[1] == {"text": "a\tb"}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'{"src": "a"}\n\n{"src": \n{"src": "b"}', "line 3: not valid JSON"),
        (b'Export\n{"src":"a","n":1}\n{"src":"b","n":2}', "line 1: not valid JSON"),
        (b'{"src": "a"}\n[1]\n{"src": "b"}', "line 2: a row must be an object"),
        (b'{"src": "a"}\n{"src": "x", "src": "y"}\n{"src": "b"}', "line 2: field 'src' is given twice"),
        (b'[{"src": "a"},\n 7,\n {"src": "b"}]', "item 2, line 2: a row must be an object"),
        (b'src,tgt\na,"1\n2"\nx,y,z\nb,2', "line 4: 3 cells under a header of 2"),
        (b'src,tgt\na,1\n"x,y\nb,2', "line 3: a quote is not closed"),
        (b'{"src": "a"}\n{"src": ' + b"[" * 10**5 + b'\n{"src": "b"}', "line 2: .*nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_placed_and_its_neighbours_are_kept(read, content, problem):
    with pytest.raises(UserError, match=f"1 bad row:\n.*rows, {problem}"):
        read(content)
    assert [row["src"] for row in read(content, bad=BadRows())] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: '[{"src": "a"},\n{"src": "b"}', "line 2.*closing"),
        (lambda: '[{"src": "a"}\n{"src": "b"}]', "line 2.*expected ','"),
        (lambda: "src,tgt,SRC\na,b,c", "2 columns named 'src'"),
        (lambda: gzip.compress(delimited(WESTERN).encode())[:-12], "incomplete gzip"),
        (lambda: parquet(objects(WESTERN))[:-20], "not a readable Parquet"),
        (lambda: saved(workbook(a=WESTERN))[:-200], "not a readable xlsx"),
        (lambda: random.Random(0).randbytes(5000), "not text"),
        (lambda: "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda: "a" * (MAX_ROW_CHARACTERS + 9), "line 1.*longer than the limit"),
        (lambda: json.dumps([{"src": "a" * 2 * MAX_ROW_CHARACTERS}]), "longer than the limit"),
        (lambda: parquet([{"src": "a" * 2 * MAX_ROW_CHARACTERS}]), "row 1.*longer than the limit"),
        (lambda: '{"src": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "nested deeper"),
        (lambda: "src,tgt\n" + 'a","b\n' * 20_000, "so many quotes are not closed"),
        (lambda: parquet_of_nulls(6_000_000), "unpacks to over"),
        (lambda: gzip.compress(b"\n" * 2**20) * 5000, "unpacks to over 200 times"),
        (lambda: gzip.compress(b"\xef\xbb\xbf") + gzip.compress(b"a\n" * 2**19) * 5000, "unpacks to over"),
    ],
)
def test_a_damaged_or_oversized_file_gets_one_message(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content())
