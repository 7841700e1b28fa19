"""Errors that the argument parser reports."""

import json

import pytest
from typer.testing import CliRunner

from calibwb.cli.main import app


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["analyze", "--json"], "Missing argument"),
        (["analyze", "study", "--batch", "many", "--json"], "Invalid value for '--batch'"),
        (["runs", "study", "--json", "--unknown"], "No such option"),
        (["analyse", "--json"], "No such command"),
        (["toolchain", "install", "--json"], "Missing argument"),
        (["--json", "runs", "study"], "No such option"),
        (["dashboard", "missing", "--json"], "is not a study"),
    ],
)
def test_usage_error_prints_json_record(arguments, expected):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert expected in json.loads(result.stdout)["error"]
    assert expected in result.stderr


@pytest.mark.parametrize("arguments", [["analyze"], ["runs", "--", "study", "--json"]])
def test_usage_error_without_json_option_leaves_stdout_empty(arguments):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stdout) == (2, "")
