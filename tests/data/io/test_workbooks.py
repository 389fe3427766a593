"""A cell is what its author saw, and no small workbook takes long."""

import datetime
import io
import json
import random
import time
import zipfile
from pathlib import Path

import openpyxl
import pytest

from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows
from paddle_trainers.errors import UserError

RECORDED = json.loads((Path(__file__).parents[2] / "references/cell_formats.json").read_text("utf-8"))
HEADER = '<row r="1"><c t="inlineStr"><is><t>src</t></is></c><c t="inlineStr"><is><t>tgt</t></is></c></row>'
ROW = "<c><v>1</v></c><c><v>2</v></c>"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.xlsx"


def read(path, bad=None):
    return [row.fields for row in read_records(path, ("src", "tgt"), bad=bad)]


def shown(path, cases):
    book = openpyxl.Workbook()
    book.active.append(["src", "tgt"])
    for number, (code, value) in enumerate(cases, 2):
        book.active.append(["x", value])
        book.active.cell(number, 2).number_format = code
    book.save(path)
    return [row["tgt"] for row in read(path)]


def write_xml(path, rows, shared_text="", sheets=1):
    """A workbook with this XML as its rows, as no library would write it."""
    stream = io.BytesIO()
    openpyxl.Workbook().save(stream)
    with zipfile.ZipFile(stream) as empty:
        parts = {name: empty.read(name).decode("utf-8") for name in empty.namelist()}
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{rows}</sheetData></worksheet>"
    parts["xl/sharedStrings.xml"] = f"<sst {space}><si><t>{shared_text}</t></si></sst>"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", listed)
    sheet = parts["xl/workbook.xml"].partition("<sheets>")[2].partition("</sheets>")[0]
    parts["xl/workbook.xml"] = parts["xl/workbook.xml"].replace(sheet, sheet * sheets)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def test_numbers_and_times_are_as_an_independent_library_shows_them(path):
    wanted = {
        (code, value): text for code, values, texts in RECORDED for value, text in zip(values, texts, strict=True)
    }
    found = dict(zip(wanted, shown(path, wanted), strict=True))
    spaceless = {case: text.replace(" ", "") for case, text in found.items()}  # Some spaces only line cells up.
    assert spaceless == {case: "".join(text.split()) for case, text in wanted.items()}
    assert (found['0.0" kg"', 2.5], found["# ?/?", 2.5], found["h:mm AM/PM", 45322.5625]) == (
        "2.5 kg",
        "2 1/2",
        "1:30 PM",
    )


def test_a_whole_date_is_iso_and_no_format_loses_a_value_or_its_sign(path):
    moment = datetime.datetime(2024, 1, 31, 13, 30)
    cases = [("mm-dd-yy", moment), ("d/m/yyyy h:mm", moment), (";;;", 5), ("#", 0), ("0.0;[Red]0.0", -1.25), ("@", 1.5)]
    assert shown(path, cases) == ["2024-01-31", "2024-01-31 13:30:00", "5", "0", "-1.3", "1.5"]


def test_any_format_code_gives_some_text(path):
    rng = random.Random(0)
    pieces = [*'0#?.,%;/ -"\\_*@[]ydhms', "E+", "General", "[>5]", "[$€]", "AM/PM", "[h]", "9"]
    values = [0, -1, 0.5, 1e300, 1e-300, 45322.5, 10**17]
    cases = [("".join(rng.choices(pieces, k=rng.randint(1, 9))), rng.choice(values)) for _ in range(600)]
    assert all(shown(path, cases))


def test_a_cell_merged_over_rows_is_in_each(path):
    book = openpyxl.Workbook()
    for row in (["src", "tgt"], ["a", "yes"], ["b"], ["c"], ["d", "no"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(path)
    assert [row["tgt"] for row in read(path)] == ["yes", "yes", "", "no"]


@pytest.mark.parametrize(
    ("rows", "good", "bad"),
    [
        (lambda: HEADER + "".join(f'<row>{ROW}<c r="XFD{n}" s="0"/></row>' for n in range(2, 5002)), 5000, 0),
        (lambda: HEADER + "".join(f'<row><c r="XFD{n}"><v>1</v></c></row>' for n in range(2, 5002)), 0, 5000),
        (lambda: HEADER.replace("</row>", '<c r="XFD1"><v>1</v></c></row>') + f"<row>{ROW}</row>" * 5000, 5000, 0),
        (lambda: HEADER + f'<row r="2000000000">{ROW}</row>', 1, 0),
    ],
    ids=["empty far cells", "filled far cells", "a far header", "a far row"],
)
def test_gaps_take_no_time(path, rows, good, bad):
    write_xml(path, rows())
    problems = BadRows()
    began = time.process_time()
    assert (len(read(path, problems)), problems.count) == (good, bad)
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: (HEADER + "<row>" + "<c/>" * 2**21 + "</row>",), "unpacks to over 200 times"),
        (lambda: (HEADER + '<row><c t="s"><v>0</v></c></row>' * 9000, "a" * 3_000_000), "unpacks to over"),
        (lambda: (HEADER + "<row>" + '<c t="s"><v>0</v></c>' * 16000 + "</row>", "\r" * 3_000_000), "row 2.*limit"),
        (lambda: (HEADER, "", 501), "more sheets than the limit of 500"),
        (lambda: (HEADER, "", 2), "several of its sheets are stored as one"),
    ],
)
def test_a_small_file_that_stands_for_a_huge_table_is_refused(path, content, message):
    write_xml(path, *content())
    began = time.process_time()
    with pytest.raises(UserError, match=message):
        sum(1 for _ in read_records(path, ("src", "tgt")))
    assert time.process_time() - began < 10
