"""Upgrade the records of an older study format in memory. Stored files are never rewritten: approvals hash them."""

from collections.abc import Callable
from typing import Any

from calibwb.study.schema import FORMAT

RecordValues = dict[str, Any]


def _upgrade_format_1(values: RecordValues) -> RecordValues:
    """Format 2 only adds fields, and their defaults describe a format-1 study."""
    return values | {"format": 2} if "format" in values else values


# By source format. A step also receives the runs that a later release added to the study, so it must be idempotent.
_UPGRADES: dict[int, Callable[[RecordValues], RecordValues]] = {1: _upgrade_format_1}


def migrate_record(values: RecordValues, stored_format: int) -> RecordValues:
    """Return the parsed study.json or run.json `values` of a study of `stored_format` in the current format."""
    for source_format in range(stored_format, FORMAT):
        values = _UPGRADES[source_format](values)
    return values
