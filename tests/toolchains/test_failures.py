"""Each failure of a toolchain gives one message, ends every child process and leaves the study unchanged."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import calibwb
from calibwb import InputError
from calibwb.backends.registry import BACKENDS
from calibwb.common import progress
from calibwb.common.hashing import hash_path
from calibwb.common.parameters import format_command_line, replace_references
from calibwb.toolchains.driver import load_driver
from calibwb.toolchains.process import Deadline
from calibwb.toolchains.recipe import list_recipe_names
from calibwb.toolchains.troubleshooting import find_known_failure, load_known_failures, summarize_output

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the test interpreters are shell scripts")


def write_interpreter(directory, commands):
    """Return a shell script that ignores the version query, and runs `commands` in place of any Python script."""
    path = directory / "python"
    path.write_text(f'#!/bin/sh\n[ "$1" = -c ] && exit\n{commands}\n')
    path.chmod(0o755)
    return path


def write_hanging_interpreter(directory):
    return write_interpreter(directory, f"cd '{directory}'; sleep 600 & echo $! > new; mv new pid; wait")


def hash_files(study):
    files = (path for path in study.rglob("*") if path.is_file() and path.name not in ("failed.log", ".lock"))
    return {path: hash_path(path) for path in files}


def wait_until(condition, timeout=30):
    end_time = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < end_time
        time.sleep(0.05)


def has_child_ended(directory):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int((directory / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("echo fusing attention; kill -SEGV $$", "compile.py crashed with signal SIGSEGV: fusing attention"),
        ("exit 137", "killed by SIGKILL"),
        ("exit 0", "without writing its artifact, quantized.onnx"),
        (": > quantized.onnx", "without writing its artifact"),
        ("echo model > quantized.onnx", "wrote outputs for 0 of 128 samples"),
        (r"printf '\033[31mValueError: bad \377 op\033[0m\n' >&2; exit 3", "exit code 3: ValueError: bad . op\\."),
        ("echo 'OSError: No space left on device'; exit 1", "Known cause: the temporary directory is full"),
    ],
)
def test_failure_names_its_cause_and_log(study, tmp_path, commands, expected):
    hashes = hash_files(study)
    with pytest.raises(InputError, match=expected) as error:
        calibwb.compile(study, python=write_interpreter(tmp_path, commands))
    log_path = study / "toolchain" / "failed.log"
    assert str(error.value).endswith(f"The log is {log_path}.") and log_path.stat().st_size
    assert hash_files(study) == hashes


def test_timeout_ends_children_and_keeps_the_earlier_artifact(study, tmp_path):
    calibwb.compile(study)
    hashes = hash_files(study)
    with pytest.raises(InputError, match=r"compile\.py timed out after 2 s"):
        calibwb.compile(study, python=write_hanging_interpreter(tmp_path), timeout="2s")
    wait_until(lambda: has_child_ended(tmp_path))
    assert hash_files(study) == hashes


def test_keyboard_interrupt_ends_children(study, tmp_path):
    def interrupt_when_started(*_):
        if (tmp_path / "pid").exists():
            raise KeyboardInterrupt

    hashes = hash_files(study)
    with pytest.raises(KeyboardInterrupt), progress.register_listener(interrupt_when_started):
        calibwb.compile(study, python=write_hanging_interpreter(tmp_path))
    wait_until(lambda: has_child_ended(tmp_path))
    assert hash_files(study) == hashes


def test_children_end_when_calibwb_is_killed(tmp_path):
    script = (
        "import os, pathlib, sys; from calibwb.toolchains.process import Deadline, run_logged; "
        "run_logged(sys.argv[1:2], environment=os.environ, log_path=pathlib.Path(sys.argv[2]), "
        "deadline=Deadline(60), on_poll=int)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, write_hanging_interpreter(tmp_path), tmp_path / "log"]
    ) as parent:
        wait_until((tmp_path / "pid").exists)
        parent.kill()
    wait_until(lambda: has_child_ended(tmp_path))


@pytest.mark.parametrize(("target", "expected"), [("rknn", r"install_toolchain\('rknn'\)"), ("aries", "qbcompiler")])
def test_missing_toolchain_is_not_installed_implicitly(create_study, tmp_path, monkeypatch, target, expected):
    monkeypatch.setenv("CALIBWB_TOOLCHAINS", str(tmp_path / "cache"))
    study = create_study(tmp_path, target, sample_count=32)
    with pytest.raises(InputError, match=expected):
        calibwb.compile(study)
    with pytest.raises(InputError, match=r"No module named .* lacks a package"):
        calibwb.compile(study, python=sys.executable)
    with pytest.raises(InputError, match="not an executable file"):
        calibwb.compile(study, python=tmp_path / "absent")
    assert not any(item.installed for item in calibwb.list_toolchains().toolchains)
    assert not (tmp_path / "cache").exists()


def test_compiler_without_a_simulator_gives_an_artifact_and_no_evidence(create_study, tmp_path):
    study = create_study(tmp_path, "aries", sample_count=32)
    result = calibwb.compile(study, python=write_interpreter(tmp_path, "echo binary > model.mxq"))
    assert (result.agrees, result.device, Path(result.artifact).read_text()) == (None, None, "binary\n")
    assert "no outputs were measured" in result.not_run[0]
    with pytest.raises(InputError, match="no outputs of a vendor's simulator"):
        calibwb.signoff(study, evidence="toolchain")


@pytest.mark.parametrize(("target", "expected"), [("ort", "no installation"), ("aries", "qbcompiler"), ("rk", "rknn")])
def test_target_without_a_recipe_is_explained(target, expected):
    with pytest.raises(InputError, match=expected):
        calibwb.install_toolchain(target)


def test_timeout_formats():
    assert [Deadline.parse(value).seconds for value in (5, "1.5", "90s", "10m", "2h")] == [5, 1.5, 90, 600, 7200]
    for value in (0, -1, "nan", "inf", "", "10ms", "soon", None, True):
        with pytest.raises(InputError, match="timeout"):
            Deadline.parse(value)


def test_cause_comes_from_the_child_of_a_failed_script():
    lines = [
        "ERROR: operator cannot be split under the memory budget",
        "Traceback (most recent call last):",
        'File "compile.py", line 9, in <module>',
        "subprocess.CalledProcessError: Command '['furiosa-compiler']' returned non-zero exit status 1.",
    ]
    assert summarize_output(lines) == lines[0]
    assert "too large" in find_known_failure("warboy", lines).cause
    assert find_known_failure("aries", ["clamp_min"]) and not find_known_failure("rknn", ["clamp_min"])


def test_documented_table_equals_the_data():
    page = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    table = re.search(r"\| Message \|.*\n.*\n((?:\|.*\n)+)", page)[1]
    expected_rows = []
    for row in load_known_failures():
        fix = replace_references(row.fix, lambda reference: f"`{format_command_line(reference)}`")
        expected_rows.append(f"| {row.message} | {row.cause} | {fix} |")
    assert table.splitlines() == expected_rows


@pytest.mark.parametrize("backend_name", BACKENDS)
def test_every_backend_has_a_complete_driver(backend_name):
    driver = load_driver(backend_name)
    assert driver.recipe in ("", *list_recipe_names())
    assert driver.runner_path.is_file() == bool(driver.simulator)
    assert bool(driver.optional_programs) == bool(driver.partial_artifacts)
