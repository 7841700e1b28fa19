"""Run a command in a subprocess, and measure its time and peak memory."""

import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from cases import ROOT, Results

from calibwb.common.parameters import ParameterReference, format_command_line

TELEMETRY_OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NNCF_CI": "1",
}
PEER_ENVIRONMENT = Path(os.environ.get("CALIBWB_BENCHMARK_PEERS", ROOT / ".venv-peers"))
_PEER_PACKAGES = ("aimet-onnx==2.42.0", "nncf==3.5.0", "amd-quark==0.13", "torch==2.13.0", "onnxruntime")
_MIN_AVAILABLE_BYTES = 2**30
_FUNCTION_TIMER = """
import json, sys, time
import calibwb
function = getattr(calibwb, sys.argv[1])
start = time.perf_counter()
function(**json.loads(sys.argv[2]))
print()
print(json.dumps({"job_seconds": time.perf_counter() - start}))
"""


def measure_command(*command: object, timeout: float | None = None) -> Results:
    """Return `seconds`, `cpu_seconds`, `megabytes` and `stopped`, and the JSON object on the command's last line.

    `stopped` is "time" after `timeout` seconds, "memory" when the machine is about to run out, "crash", or empty.
    """
    initial_cpu_seconds = _get_child_cpu_seconds()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=os.environ | TELEMETRY_OFF)
        result = _monitor_process(process, timeout)
        stdout.seek(0)
        last_line = stdout.read().strip().rpartition("\n")[2]
        stderr.seek(0)
        error_text = stderr.read().strip()
    is_verdict = process.returncode == 3 or (process.returncode == 1 and "Traceback" not in error_text)
    if process.returncode and not is_verdict and not result["stopped"]:
        print(error_text[-1500:], file=sys.stderr)
        return result | {"stopped": "crash", "error": error_text.rpartition("\n")[2][:200]}
    printed = json.loads(last_line) if last_line.startswith("{") else {}
    return {"cpu_seconds": _get_child_cpu_seconds() - initial_cpu_seconds} | printed | result


def require_success(result: Results) -> Results:
    """Return the `result` of `measure_command`, or raise RuntimeError if the command did not finish."""
    if result["stopped"]:
        raise RuntimeError(f"A measured command did not finish: {result}")
    return result


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _monitor_process(process: psutil.Popen, timeout: float | None) -> Results:
    start = time.perf_counter()
    peak_megabytes = 0.0
    stop_reason = ""
    while not stop_reason:
        peak_megabytes = max(peak_megabytes, _read_peak_megabytes(process))
        try:
            process.wait(0.05)
            break
        except psutil.TimeoutExpired:
            if timeout and time.perf_counter() - start > timeout:
                stop_reason = "time"
            elif psutil.virtual_memory().available < _MIN_AVAILABLE_BYTES:
                stop_reason = "memory"
    if stop_reason:
        process.kill()
        process.wait()
    return {"seconds": time.perf_counter() - start, "megabytes": peak_megabytes, "stopped": stop_reason}


def _read_peak_megabytes(process: psutil.Process) -> float:
    """Return the kernel's peak resident set size, summed over `process` and its children."""
    try:
        statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in (process, *process.children())]
    except (OSError, psutil.Error):
        return 0
    lines = (line for status in statuses for line in status.splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def build_cli_arguments(function: str, arguments: list[Any], options: dict[str, Any]) -> list[str]:
    """Return the command-line arguments that call the public `function`."""
    return shlex.split(format_command_line(ParameterReference(function, arguments, options)))[1:]


def measure_cli(*arguments: object) -> Results:
    return measure_command(sys.executable, "-m", "calibwb", *arguments)


def measure_calibwb_job(job: str, *arguments: object) -> Results:
    return measure_command(sys.executable, Path(__file__).with_name("calibwb_jobs.py"), job, *arguments)


def measure_peer_job(job: str, *arguments: object, timeout: float | None = None) -> Results:
    if not PEER_ENVIRONMENT.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        subprocess.run([PEER_ENVIRONMENT / "bin" / "pip", "install", "-q", *_PEER_PACKAGES], check=True)
    script = Path(__file__).with_name("peer_jobs.py")
    return measure_command(PEER_ENVIRONMENT / "bin" / "python", script, job, *arguments, timeout=timeout)


def measure_function(name: str, **arguments: Any) -> Results:
    """Call the public function `name` in a new process. `job_seconds` excludes the import of its module."""
    return measure_command(sys.executable, "-c", _FUNCTION_TIMER, name, json.dumps(arguments, default=str))


def format_cost(seconds: float, megabytes: float) -> str:
    return f"{seconds:.1f} s, {megabytes / 1024:.2f} GB"
