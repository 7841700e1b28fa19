"""Errors and progress reach the log."""

import logging

import pytest

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.progress import report_progress
from calibwb.study.migrations import migrate_record


def test_programming_error_in_any_package_is_logged(caplog):
    with pytest.raises(InputError, match="Cannot read"), wrap_as_input_error("Cannot read", "Retry."):
        migrate_record({}, stored_format=0)
    assert [record.levelname for record in caplog.records if "migrations.py" in record.getMessage()] == ["WARNING"]


def test_each_step_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "calibwb"):
        for step in ("First", "Second"):
            for done in range(3):
                report_progress(step, done, 3)
    assert caplog.messages == ["First", "Second"]
