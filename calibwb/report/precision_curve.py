"""The mixed-precision curve of a tuned run, as table rows. Result types are imported for annotations only."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from calibwb.report.formatting import format_decibels, format_metric_value

if TYPE_CHECKING:
    from calibwb.study.schema import MixedPrecisionPoint


def format_curve_rows(curve: Sequence["MixedPrecisionPoint"], wide_type: str) -> list[dict[str, str]]:
    """Return one row for each point, without the columns that no point has a value for."""
    rows = []
    for point in curve:
        row = {
            f"Activations as {wide_type}": f"{point.budget:.0%}",
            "Tensors": str(point.tensors),
            "Weights": str(point.weight_tensors or ""),
            "Bytes moved": "" if point.added_bytes is None else f"{point.added_bytes:+.1%}",
            "16-bit MACs": "" if point.wide_macs is None else f"{point.wide_macs:.1%}",
            "Validation": format_decibels(point.validation_db),
        }
        for metric in point.metrics[:1]:
            fp32, int8 = (format_metric_value(metric.name, value) for value in (metric.fp32, metric.int8))
            row[f"{metric.title} (FP32 {fp32})"] = int8
        rows.append(row | {"Chosen": "yes" if point.selected else ""})
    columns = dict.fromkeys(column for row in rows for column in row)
    filled_columns = [column for column in columns if any(row.get(column) for row in rows)]
    return [{column: row.get(column, "") for column in filled_columns} for row in rows]
