"""SROIE's key fields land on the lines that a reader of the receipt would mark."""

import json

import pytest

from tests.page_files import only_page, write_page
from trainyard.errors import DataError


def receipt(folder, rows, fields, by_column=False):
    """`rows` are the receipt's rows, with `|` between cells. Gives the labelled cells, and the notes."""
    cells = [(x, y, text) for y, row in enumerate(rows) for x, text in enumerate(row.split("|")) if text]
    lines = []
    for column, row, text in sorted(cells) if by_column else cells:
        x, y = 5 + 60 * column, 2 + 9 * row - column  # the scan is a little skewed
        lines.append(f"{x},{y},{x + 50},{y},{x + 50},{y + 7},{x},{y + 7},{text}\n")
    write_page(folder / "img")
    for name, content in (("box", "".join(lines)), ("entities", json.dumps(fields))):
        (folder / name).mkdir()
        (folder / name / "page.txt").write_text(content)
    page = only_page(folder)
    places = sorted(cells) if by_column else cells
    labels = {(row, column): region.label for (column, row, _), region in zip(places, page.regions, strict=True)}
    return {place: label for place, label in labels.items() if label != "other"}, page.notes


def test_all_four_fields(tmp_path):
    rows = ["OLD MILL CAFE", "12, Quay Road,", "East Yard", "Tea 9.00", "Date 01/02/2019", "Total", "9.00", "Cash 9.00"]
    fields = {"company": "OLD MILL CAFF", "address": "12, QUAY ROAD, EAST YARD", "date": "01/02/2019", "total": "$9.00"}
    labels, notes = receipt(tmp_path, rows, fields)
    assert labels == {(0, 0): "company", (1, 0): "address", (2, 0): "address", (4, 0): "date", (6, 0): "total"}
    assert notes == []


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    ("rows", "total", "expected"),
    [
        (["TOTAL|:|7.50", "CASH|:|7.50"], "7.50", (0, 2)),
        (["TOTAL|RM|7.50", "CASH|RM|7.50", "CHANGE|RM|0.00"], "RM7.50", (0, 2)),
        (["SUB-TOTAL|7.50", "AMOUNT DUE|7.50", "VISA|7.50"], "7.50", (1, 1)),
        (["GRAND TOTAL|7.50", "TOTAL PAID|7.50"], "7.50", (0, 1)),
        (["TOTAL EXCL. GST|7.50", "TOTAL INCL. GST|7.50", "GST SUMMARY", "TOTAL|7.50"], "7.50", (1, 1)),
        (["SOUP|17.50", "TOTAL|3|7.50", "CASH 7.50"], "7.50", (1, 2)),
        (["TOTAL|1,007.50", "CASH|1007.5"], "1007.5", (0, 1)),
    ],
)
def test_the_total_is_on_the_row_that_names_it(rows, total, expected, by_column, tmp_path):
    assert receipt(tmp_path, rows, {"total": total}, by_column) == ({expected: "total"}, [])


def test_a_total_that_no_row_names_gets_a_note(tmp_path):
    labels, notes = receipt(tmp_path, ["SOUP|7.50", "BREAD|7.50"], {"total": "7.50"})
    assert labels == {(1, 1): "total"} and "no row" in notes[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["QUAY DELI LTD (1234567-K)", "THANK YOU"], [0]),
        (["QUAY DELI LTD CO. NO. 1234567-K", "QUAY DELI"], [0]),
        (["QUAY DEL1 LTD (1234567-K)"], [0]),
        (["WELCOME", "QUAY", "DELI LTD (1234567-K)"], [1, 2]),
        (["THANKS FROM QUAY DELI LTD", "QUAY DELI LTD"], [1]),
        (["ANOTHER SHOP"], []),
    ],
)
def test_a_company_is_found_beside_its_number(rows, expected, tmp_path):
    labels, notes = receipt(tmp_path, rows, {"company": "Quay Deli Ltd"})
    assert labels == {(row, 0): "company" for row in expected} and bool(notes) == (not expected)


def test_a_date_is_not_the_end_of_another(tmp_path):
    labels, _ = receipt(tmp_path, ["DUE 13/04/21", "TILL 2 3/04/21 10:15"], {"date": "3/04/21"})
    assert labels == {(1, 0): "date"}


def test_a_numbered_row_is_not_read_as_corners(tmp_path):
    write_page(tmp_path)
    (tmp_path / "page.tsv").write_text("".join(f"{index},1,1,9,1,9,5,1,5,TEA,other\n" for index in range(5)))
    with pytest.raises(DataError, match="nine numbers"):
        only_page(tmp_path)
