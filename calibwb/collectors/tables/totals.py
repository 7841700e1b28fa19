"""Remove the totals rows that spreadsheets and reports add to a table."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TOTAL_WORDS = r"(grand |sub[- ]?|\d+ )?totals?( \d+)?|totale|totaal|sum|summe|gesamt|gesamtergebnis|合计|合計|합계"
_TOTAL_PATTERN = rf"^\s*({_TOTAL_WORDS})\s*:?\s*$"
# These are also plausible class names, so they mark only the last rows of a table.
_STATISTIC_WORDS = r"total .{1,30}|all|overall|average|avg|mean|median|min|max|count|std"
_FOOTER_LABEL = re.compile(rf"\s*({_TOTAL_WORDS}|{_STATISTIC_WORDS})\s*:?\s*", re.I)
_MAX_CATEGORIES = 24
_MAX_FOOTER_ROWS = 8
_MIN_SUMMED_ROWS = 8
_SUM_TOLERANCE = 1e-3


def is_summary_label(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FOOTER_LABEL.fullmatch(cell))


class TotalsFilter:
    """Filters one pass over a table. `removed_count` is the number of rows removed so far."""

    def __init__(self) -> None:
        self.removed_count = 0

    def filter_batches(self, batches: Iterable[pa.RecordBatch], numeric: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows that are data. The `numeric` columns are compared with their sums."""
        sums = np.zeros(len(numeric))
        row_count = 0
        previous = None
        for batch in batches:
            batch = self._remove_labelled_totals(batch)
            if not len(batch):
                continue
            if previous is not None:
                sums += _sum_columns(previous, numeric)
                row_count += len(previous)
                yield previous
            previous = batch
        if previous is None:
            return
        data_count = len(previous) - _count_footer_rows(previous)
        if data_count and row_count + data_count > _MIN_SUMMED_ROWS:
            sums += _sum_columns(previous.slice(0, data_count - 1), numeric)
            if _matches_sums(_sum_columns(previous.slice(data_count - 1, 1), numeric), sums):
                data_count -= 1
        self.removed_count += len(previous) - data_count
        if data_count:
            yield previous.slice(0, data_count)

    def _remove_labelled_totals(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Remove totals and subtotals in any row, unless their label is one of the few categories of its column."""
        for name in batch.schema.names:
            column = batch[name]
            if not pa.types.is_string(column.type):
                continue
            is_total = pc.match_substring_regex(column, _TOTAL_PATTERN, ignore_case=True).fill_null(False)
            if is_total.true_count and len(column.unique()) > min(_MAX_CATEGORIES, len(column) // 2):
                self.removed_count += is_total.true_count
                batch = batch.filter(pc.invert(is_total))
        return batch


def _count_footer_rows(batch: pa.RecordBatch) -> int:
    """Count the last rows that have a summary label that no earlier row of its column has."""
    columns = [column for column in batch.columns if pa.types.is_string(column.type)]
    for count in range(min(_MAX_FOOTER_ROWS, len(batch))):
        row = len(batch) - 1 - count
        labelled = (column for column in columns if is_summary_label(column[row].as_py()))
        if not any(column.index(column[row]).as_py() == row for column in labelled):
            return count
    return 0


def _sum_columns(batch: pa.RecordBatch, names: Sequence[str]) -> np.ndarray:
    columns = (batch[name] for name in names)
    with np.errstate(all="ignore"):
        return np.array([np.nansum(column.to_numpy(zero_copy_only=False).astype(np.float64)) for column in columns])


def _matches_sums(row: np.ndarray, sums: np.ndarray) -> bool:
    """Return whether most non-zero cells of `row` equal the `sums` of the rows above it."""
    with np.errstate(all="ignore"):
        matches = np.isclose(row, sums, rtol=_SUM_TOLERANCE, atol=0) | (row == sums.round(2))
    is_filled = row != 0
    return bool(2 * np.sum(matches & is_filled) > np.sum(is_filled))
