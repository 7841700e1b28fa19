"""The entry point for tables and series. PyArrow is imported only when a table is opened."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibwb.collectors.dataset import DataSource, IndexedDataset
from calibwb.collectors.labels import ground_truth
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sources import file_lists
from calibwb.collectors.tables import shards, workbooks
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from calibwb.collectors.tables.reader import TableReader

_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx")


def is_table(data: Any, preprocessor: SamplePreprocessor) -> bool:
    """Return whether `data` is a DataFrame, a table file, which may be gzip-compressed text, or a sharded table."""
    if not isinstance(data, Path):
        return any(base.__name__ == "DataFrame" and base.__module__.startswith("pandas") for base in type(data).__mro__)
    if data.is_dir():
        # A transform receives each file of a directory as one item.
        return not preprocessor.transform and bool(shards.list_shards(data))
    suffixes = (*TABLE_SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES))
    return data.name.lower().endswith(suffixes) and data.is_file() and not file_lists.is_json_index(data)


def open_table_source(data: Any, eval_data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> DataSource:
    """Return the samples or windows of the table `data`, and the held-out ones of `eval_data`, with `labels`."""
    table = open_table(data, None, preprocessor, temp_directory)
    tables = [table] if eval_data is None else [table, open_table(eval_data, table, preprocessor, temp_directory)]
    source = _create_source(tables, preprocessor)
    if path := preprocessor.settings.labels_file:
        # Labels listed in order can belong to only one table: the held-out one, where they are scored.
        dataset = ground_truth.attach_label_file(
            source.holdout or source.dataset, path, None, preprocessor, temp_directory
        )
        source = replace(source, holdout=dataset) if source.holdout else replace(source, dataset=dataset)
    if table.sheet:
        source.preprocessing["sheet"] = table.sheet.name
    source.findings += [note for item in tables for note in _report_totals(item)]
    return source


def open_table_dataset(data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> IndexedDataset:
    """Return the samples of one table, where the other source is of another kind. A labels file is not applied."""
    from calibwb.collectors.sources import table_rows
    from calibwb.collectors.tables import orientation

    table = open_table(data, None, preprocessor, temp_directory)
    if not orientation.holds_samples(table, preprocessor):
        raise InputError(f"{table} holds series, so `data` and `eval_data` must both be files of series.")
    (dataset,) = table_rows.create_row_datasets([table], preprocessor)
    dataset.findings += _report_totals(table)
    return dataset


def _create_source(tables: "list[TableReader]", preprocessor: SamplePreprocessor) -> DataSource:
    from calibwb.collectors.series import source
    from calibwb.collectors.sources import table_rows
    from calibwb.collectors.tables import orientation

    if not orientation.holds_samples(tables[0], preprocessor):
        logger.info("Reading %s as time series", tables[0])
        eval_table = tables[1] if len(tables) > 1 else None
        return source.open_series_source(tables[0], eval_table, preprocessor.model, preprocessor.settings)
    logger.info("Reading %s as one sample per row", tables[0])
    datasets = table_rows.create_row_datasets(tables, preprocessor)
    preprocessing = datasets[-1].preprocessing | datasets[0].preprocessing
    return DataSource(datasets[0], datasets[1] if len(datasets) > 1 else None, None, preprocessing)


def open_table(
    data: Any, data_table: "TableReader | None", preprocessor: SamplePreprocessor, temp_directory: Path
) -> "TableReader":
    """Open `data`, which is the holdout source if `data_table` is given."""
    from calibwb.collectors.tables.list_cells import convert_list_cells
    from calibwb.collectors.tables.reader import DataFrameReader, TableReader

    if not isinstance(data, Path):
        name = "the DataFrame" if data_table is None else "the holdout DataFrame"
        table = TableReader(Path(name), temp_directory, reader=DataFrameReader(data))
    elif data.suffix.lower() == ".xlsx":
        table = _open_sheet(data, data_table, preprocessor, temp_directory)
        logger.info("Reading %s", table)
    else:
        table = TableReader(data, temp_directory)
    return table if preprocessor.transform or preprocessor.settings.tokenizer else convert_list_cells(table)


def _open_sheet(
    path: Path, data_table: "TableReader | None", preprocessor: SamplePreprocessor, temp_directory: Path
) -> "TableReader":
    """Open the sheet of the workbook `path` that `sheet` names, or else the one that fits the model."""
    from calibwb.collectors.tables.reader import TableReader

    sheet_name = preprocessor.settings.sheet
    sheets = workbooks.convert_sheets(path, temp_directory)
    if sheet_name and not (data_table and data_table.sheet):
        return TableReader(path, temp_directory, workbooks.get_sheet(path, sheets, sheet_name))
    if data_table and data_table.sheet and path.samefile(data_table.path):
        sheets = [sheet for sheet in sheets if sheet.number != data_table.sheet.number] or sheets
    if sheet_name and (sheet := workbooks.find_sheet(sheets, sheet_name)):
        return TableReader(path, temp_directory, sheet)
    usable = []
    for sheet in sheets if len(sheets) > 1 else ():
        with suppress(InputError):
            table = TableReader(path, temp_directory, sheet)
            _create_source([data_table, table] if data_table else [table], preprocessor)
            usable.append(sheet)
    longest = max(sheets, key=lambda sheet: sheet.row_count)
    return TableReader(path, temp_directory, workbooks.select_data_sheet(path, usable) if usable else longest)


def _report_totals(table: "TableReader") -> list[Finding]:
    if not table.totals_row_count:
        return []
    return [
        create_finding("note", "rows-totals", table.path.name, f"{table.totals_row_count} totals row(s) were left out.")
    ]
