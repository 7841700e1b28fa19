"""Convert the sheets of an xlsx workbook to delimited text, so that one reader finds titles and headers."""

import csv
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path

from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.common.formatting import format_name_list

MAX_WORKBOOK_BYTES = 2**31
# A sheet with this many times fewer rows than another holds notes or a summary.
_MINOR_SHEET_RATIO = 10


@dataclass(frozen=True)
class Sheet:
    """`number` counts from 1. `text_path` is the tab-separated copy, which has `row_count` non-empty rows."""

    name: str
    number: int
    text_path: Path
    row_count: int


def convert_sheets(path: Path, temp_directory: Path) -> list[Sheet]:
    """Return the non-empty sheets of the workbook at `path`."""
    import openpyxl

    sheets = []
    with wrap_as_input_error(f"Cannot read {path}", "Check that it is a complete xlsx file."):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{path} expands past the limit of 2 GB. Save the sheet as CSV or Parquet.")
        with path.open("rb") as workbook_file:
            workbook = openpyxl.load_workbook(workbook_file, read_only=True, data_only=True)
            for number, worksheet in enumerate(workbook.worksheets, start=1):
                text_path = temp_directory / uuid.uuid4().hex
                column_count = worksheet.max_column
                if worksheet.max_row in (None, 1):
                    # Some writers record no dimensions, or one cell; openpyxl would then read only that cell.
                    worksheet.reset_dimensions()
                    column_count = max(map(len, worksheet.iter_rows(values_only=True)), default=1)
                row_count = 0
                with text_path.open("w", newline="", encoding="utf-8") as file:
                    writer = csv.writer(file, delimiter="\t")
                    for row in worksheet.iter_rows(max_col=column_count, values_only=True):
                        if any(cell is not None for cell in row):
                            writer.writerow(row)
                            row_count += 1
                if row_count:
                    sheets.append(Sheet(worksheet.title, number, text_path, row_count))
    if not sheets:
        raise InputError(f"{path} holds no rows. Give a file with data.")
    return sheets


def find_sheet(sheets: list[Sheet], name: str) -> Sheet | None:
    """Return the sheet with this name in any letter case, or else with this number."""
    by_key = {str(sheet.number): sheet for sheet in sheets} | {sheet.name.casefold(): sheet for sheet in sheets}
    return by_key.get(name.casefold())


def get_sheet(path: Path, sheets: list[Sheet], name: str) -> Sheet:
    sheet = find_sheet(sheets, name)
    if sheet is None:
        raise InputError(
            f"{path}: {make_unknown_name_error('sheet with data', name, [sheet.name for sheet in sheets])}"
        )
    return sheet


def select_data_sheet(path: Path, sheets: list[Sheet]) -> Sheet:
    """Return the one sheet of `sheets` that is not far shorter than another."""
    longest = max(sheet.row_count for sheet in sheets)
    candidates = [sheet for sheet in sheets if sheet.row_count * _MINOR_SHEET_RATIO > longest]
    if len(candidates) > 1:
        raise InputError(
            f"{path} has several sheets of data ({format_name_list([sheet.name for sheet in candidates])}). "
            "Choose the one of `data` with `sheet`, or save the sheet as a file of its own."
        )
    return candidates[0]
