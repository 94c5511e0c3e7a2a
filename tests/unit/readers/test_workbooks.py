"""A workbook's sheet reads as its CSV file does, and whatever would be lost is named."""

import datetime
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from litpolicy.data.readers.files import DATA_FILES, FileOptions
from litpolicy.data.readers.records import read_records
from litpolicy.data.readers.sources import find_files
from litpolicy.data.readers.tables import read_table
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.tables import markets

POINTS = [["x", "y"], [1, 2.5], [2, 4.5], [3, 6.5]]


def save(name="book.xlsx", *, hidden=(), merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(name)
    return name


def rewrite(name, old, new):
    """Change a workbook's XML, to make it as another program writes it."""
    with zipfile.ZipFile(name) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    assert any(re.search(old, content) for content in parts.values())
    with zipfile.ZipFile(name, "w") as archive:
        for part, content in parts.items():
            archive.writestr(part, re.sub(old, new, content))


def table(path, **options):
    options = FileOptions(**options)
    return read_table(path, options).frame, options.warnings


def records(path):
    options = FileOptions()
    (file,) = find_files(path, DATA_FILES)
    return list(read_records(file, ("prompt", "completion"), options)), options.warnings


def test_typed_cells_are_text_as_a_sheet_shows_them():
    cells = ["007", 7, 0.1 + 0.2, True, datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 9, 5), "a\nb", "NA"]
    save(rows=[["Questions"], [], [None, "prompt", "completion"], *([None, cell] for cell in cells)])
    rows, warnings = records("book.xlsx")
    texts = ["007", "7", "0.3", "TRUE", "2024-01-31", "2024-01-31 09:05:00", "a\nb", "NA"]
    assert [row for _, row in rows] == [{"prompt": text, "completion": ""} for text in texts]
    assert [place for place, _ in rows] == [f"book.xlsx, row {number}" for number in range(4, 12)]
    assert not warnings


def test_a_table_keeps_its_types_and_its_rows_numbers():
    rows = [[1, True, None, "a\nb", "12"], [], [2.5, False, "NA", "c", "13"], [3, True, 4, "d", "14"]]
    save(rows=[["A title"], [], ["Amount\n(EUR)", "flag", "gap", "text", "digits"], *rows])
    Path("clean.csv").write_text(
        'amount_eur,flag,gap,text,digits\n1,True,,"a\nb",12\n\n2.5,False,NA,c,13\n3,True,4,d,14'
    )
    pd.testing.assert_frame_equal(table("book.xlsx")[0], table("clean.csv")[0])
    assert read_table("book.xlsx", FileOptions()).where(1) == "book.xlsx, row 6"


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_typed_number_is_never_taken_for_thousands(decimal):
    save(rows=[["typed", "mixed", "text"], [65.825, 65.825, "0,5"], [1.125, "1,5", "2,25"], [2.375, "2,5", "1,75"]])
    frame, warnings = table("book.xlsx", decimal=decimal)
    assert frame.to_numpy().tolist() == [[65.825, 65.825, 0.5], [1.125, 1.5, 2.25], [2.375, 2.5, 1.75]]
    assert not warnings


def test_typed_dates_are_read_whatever_the_format_of_the_training_file_was():
    bars = markets.bars_at(pd.date_range("2024-01-01", periods=400, freq="5min"))
    bars.to_excel("bars.xlsx", index=False)
    typed = markets.load("bars.xlsx", time_format="%d/%m/%Y %H:%M")
    assert typed.describe()["fingerprint"] == markets.load(bars).describe()["fingerprint"]


def test_several_sheets_of_data_are_named_and_one_is_chosen_after_a_colon():
    save(**{"Run 1.0": POINTS, "Run 2.0": [["x", "y"], [7, 8.5], [8, 9.5]]})
    with pytest.raises(UsageError, match=r"several sheets of data: Run 1.0, Run 2.0.*'book.xlsx:Run 1.0'"):
        table("book.xlsx")
    assert table("book.xlsx:run 2.0")[0]["x"].tolist() == [7, 8]
    assert table("*.xlsx:Run 1.0")[0]["x"].tolist() == [1, 2, 3]
    with pytest.raises(UsageError, match=r"no sheet 'Third'. It has: Run 1.0, Run 2.0"):
        table("book.xlsx:Third")


def test_sheets_in_a_list_are_splits_and_a_changed_sheet_is_read_anew():
    def prompts(word):
        return [["prompt", "completion"], *([f"{word} {number}", "yes"] for number in range(6))]

    for word in ("first", "second"):
        save(train=prompts("seen"), test=prompts(word))
        data = TextData(["book.xlsx:train", "book.xlsx:test"], val_fraction=0)
        assert (data.size("train"), data.size("test")) == (6, 6)
        assert word in str(data.text_splits.examples("test", [0])[0].prompt)


def test_notes_and_hidden_sheets_are_passed_over_and_named():
    save(About=[["Measured in May"], ["by the lab"]], Lookup=POINTS[:3], Data=POINTS, Empty=[], hidden=["Lookup"])
    frame, warnings = table("book.xlsx")
    assert len(frame) == 3
    assert warnings == ["Of book.xlsx, the sheet Data is read, and not About, Lookup."]
    assert len(table("book.xlsx:Lookup")[0]) == 2


def test_a_cell_that_is_merged_over_rows_fills_them():
    save(rows=[["prompt", "completion"], ["Hi", "a"], [None, "b"], ["Bye", "c"]], merged=["A2:A3"])
    assert [row["prompt"] for _, row in records("book.xlsx")[0]] == ["Hi", "Hi", "Bye"]


def test_errors_are_named_and_are_refused_in_text_that_would_be_trained():
    save(rows=[*POINTS, [4, "#DIV/0!"]])
    frame, warnings = table("book.xlsx")
    assert frame["y"].isna().tolist() == [False, False, False, True]
    assert "B5 (#DIV/0!)" in warnings[0]
    save(rows=[["prompt", "completion", "note"], ["a", "b", "#N/A"]])
    assert "C2 (#N/A)" in records("book.xlsx")[1][0]
    save(rows=[["prompt", "completion"], ["a", "#REF!"]])
    with pytest.raises(UsageError, match=r"cell B2 \(#REF!\) holds an error"):
        records("book.xlsx")


@pytest.mark.parametrize("result", [b"<v/>", b"", b"<v>0</v>"])
def test_formulas_that_were_never_calculated_are_named(result):
    save(rows=[["x", "y"], [1, "=A2*2"], [2, "=A3*2"]])
    rewrite("book.xlsx", rb"<v ?/>|<v></v>", result)
    with pytest.raises(UsageError, match="formulas that were never calculated: B2, B3"):
        table("book.xlsx")


def test_a_formula_is_read_as_its_stored_result():
    save(rows=[["x", "y", "note"], [0, "=A2*2", '=""'], [2, "=A3*2", "n"]])
    rewrite("book.xlsx", rb'><f>""</f>', rb' t="str"><f>""</f>')
    rewrite("book.xlsx", rb"(A2\*2</f>)(<v ?/>|<v></v>)", rb"\1<v>0</v>")
    rewrite("book.xlsx", rb"<f>A3\*2</f>(<v ?/>|<v></v>)", rb'<f t="shared" si="0"/><v>4</v>')
    assert table("book.xlsx")[0]["y"].tolist() == [0, 4]


def test_a_stray_cell_far_away_is_refused_before_it_fills_the_memory():
    book = openpyxl.load_workbook(save(rows=POINTS))
    book.active["XFD1048576"].number_format = "0.00"
    book.save("styled.xlsx")
    assert len(table("styled.xlsx")[0]) == 3
    book.active["XFD1048576"] = 1
    book.save("stray.xlsx")
    with pytest.raises(UsageError, match="row 1,048,576 and column XFD, which is over the limit of 20,000,000 cells"):
        table("stray.xlsx")


def test_an_open_document_sheet_is_read():
    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in POINTS)
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    body = f'<office:spreadsheet><table:table table:name="Data">{rows}</table:table></office:spreadsheet>'
    with zipfile.ZipFile("book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        root = "office:document-content"
        archive.writestr("content.xml", f"<{root} {names}><office:body>{body}</office:body></{root}>")
    assert table("book.ods")[0].to_numpy().tolist() == POINTS[1:]
    rewrite("book.ods", rb'office:value-type="float" office:value="4.5"', rb'table:formula="of:=1+1"')
    with pytest.raises(UsageError, match=r"never calculated: =1\+1"):
        table("book.ods")


def test_in_a_folder_a_workbook_is_read_only_where_there_is_no_other_data():
    Path("data").mkdir()
    save("data/book.xlsx", rows=POINTS)
    Path("data/~$book.xlsx").write_text("Excel's lock")
    Path("data/README.txt").write_text("Points")
    assert len(table("data")[0]) == 3
    Path("data/book.csv").write_text("x,y\n1,2.5\n")
    frame, warnings = table("data")
    assert len(frame) == 1
    assert "book.xlsx" in warnings[0]
