"""The command line's renderers, log and spelling of parameters."""

import json

import pytest
from builders import run_cli

import calibwb
from calibwb.cli.renderers.registry import RENDERERS
from calibwb.common.parameters import format_for_cli


def test_every_command_function_has_renderer():
    assert RENDERERS.keys() == set(calibwb.__all__) - {"InputError", "capture"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give `time_column`.", "Give --time-column."),
        ("`holdout=N`, `overwrite=True`, `add_layers=False`", "--holdout N, --overwrite, --no-add-layers"),
        ("`shape={'x': [1, 8]}`", "--shape x=1,8"),
        (
            "`analyze('my study', overrides=['a*=16', 'b=8'])`",
            "calibwb analyze 'my study' --override 'a*=16' --override b=8",
        ),
        ("`verify(STUDY)`", "calibwb signoff --verify STUDY"),
        ("Run `qbcompiler parse`.", "Run `qbcompiler parse`."),
    ],
)
def test_references_become_flags(message, expected):
    assert format_for_cli(message) == expected


def test_verbose_logs_to_stderr_only(forecaster):
    default = run_cli("check", forecaster, "--json")
    verbose = run_cli("check", forecaster, "--json", "--verbose")
    assert default.stderr == ""
    assert "INFO calibwb." in verbose.stderr
    assert json.loads(verbose.stdout) == json.loads(default.stdout)
