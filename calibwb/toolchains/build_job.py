"""Run compile.py and a backend's simulator in a scratch directory. runners/__init__.py specifies the files."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.common import progress
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.toolchains.driver import ToolDriver
from calibwb.toolchains.environment import ToolEnvironment
from calibwb.toolchains.process import Deadline, ProcessResult, run_logged
from calibwb.toolchains.troubleshooting import find_known_failure, summarize_output

logger = logging.getLogger(__name__)

LAYER_SAMPLE_COUNT = 2
_VERSION_PREFIX = "version: "
_VERSION_SCRIPT = f"""\
import importlib.metadata, sys
print({_VERSION_PREFIX!r} + next((item.version for item in importlib.metadata.distributions(name=sys.argv[1])), ""))
"""


@dataclass
class BuildJob:
    """One build in the scratch directory `root`. Each failure is an InputError that names `log_path`.

    Attributes:
        not_run: A sentence for each step that was skipped.
        tool_version: The installed version of the driver's distribution, "" if it is absent, or None if unknown.
    """

    backend_name: str
    driver: ToolDriver
    environment: ToolEnvironment
    root: Path
    log_path: Path
    deadline: Deadline
    not_run: list[str] = field(default_factory=list)
    tool_version: str | None = None
    _sample_count: int = 0
    _finished_count: int = 0

    def __post_init__(self) -> None:
        for name in ("build", "inputs", "outputs", "tmp"):
            (self.root / name).mkdir()

    @property
    def compiler_directory(self) -> Path:
        return self.root / "compiler"

    @property
    def build_directory(self) -> Path:
        return self.root / "build"

    @property
    def qdq_model_path(self) -> Path:
        return self.build_directory / "model.qdq.onnx"

    def query_tool_version(self) -> None:
        """Set `tool_version`. A broken interpreter is left for the next step to report."""
        arguments = ["-c", _VERSION_SCRIPT, self.driver.distribution]
        result = self._run_python(arguments, lambda: progress.report_progress(f"Starting {self.driver.tool}"))
        for line in result.lines:
            if line.startswith(_VERSION_PREFIX.strip()):
                self.tool_version = line[len(_VERSION_PREFIX) :]

    def run_script(self) -> list[str]:
        """Run compile.py, and return the glob patterns of its artifacts."""
        script = self.compiler_directory / "compile.py"
        result = self._run_python([script], lambda: progress.report_progress("Running compile.py"))
        if result.exit_code == 1:
            for program in self.driver.optional_programs:
                if program in "".join(result.lines[-1:]) and not self.environment.has_program(program):
                    self.skip_step(
                        f"{program} is not on PATH, so compile.py did not finish and no device binary was built."
                    )
                    return self.driver.partial_artifacts
        self._check_result("compile.py", result)
        self.find_artifacts(self.driver.artifacts, result.lines)
        return self.driver.artifacts

    def skip_step(self, description: str) -> None:
        logger.info("%s", description)
        self.not_run.append(description)

    def run_simulator(self, graph: Graph, chip: str, samples: Iterable[Arrays], sample_count: int) -> None:
        """Simulate `chip` on `samples`, which hold the inputs of the device graph `graph`."""
        self._sample_count = sample_count
        for index, sample in enumerate(samples):
            progress.report_progress("Writing the held-out inputs", index + 1, sample_count)
            np.savez(self._get_sample_path("inputs", index), *(sample[name] for name in graph.inputs))
        job_path = self.root / "job.json"
        job_path.write_text(json.dumps(self._describe_job(graph) | {"chip": chip}), encoding="utf-8")
        result = self._run_python([self.driver.runner_path, job_path], self._report_simulator_progress)
        is_building = self.driver.runner_builds and not any(self.build_directory.glob(self.driver.artifacts[0]))
        self._check_result("compile.py" if is_building else self.driver.simulator, result)
        if is_building:
            self.find_artifacts(self.driver.artifacts, result.lines)
        if self._count_outputs() < sample_count:
            problem = f"{self.driver.simulator} wrote outputs for {self._finished_count} of {sample_count} samples"
            raise self._make_error(problem, result.lines)

    def find_artifacts(self, patterns: list[str], lines: Sequence[str] = ()) -> list[Path]:
        """Return the non-empty files that match `patterns`, of which the first must have a match."""
        matches = [
            sorted(path for path in self.build_directory.glob(pattern) if path.is_file() and path.stat().st_size)
            for pattern in patterns
        ]
        if not matches[0]:
            raise self._make_error(f"compile.py ended without writing its artifact, {patterns[0]}", lines)
        return [path for paths in matches for path in paths]

    def load_outputs(self, graph: Graph, index: int) -> Arrays:
        """Return the simulator's outputs for the sample `index`, in the names and shapes of `graph`."""
        problem = f"The outputs of {self.driver.simulator} do not fit model.onnx"
        with (
            wrap_as_input_error(problem, f"The log is {self.log_path}."),
            np.load(self._get_sample_path("outputs", index)) as saved,
        ):
            return {
                name: _restore_shape(array, graph.types[name].shape).astype(graph.get_dtype(name))
                for name, array in zip(graph.outputs, saved.values(), strict=True)
            }

    def load_layer_energies(self) -> dict[str, list[float]]:
        """Return the signal and noise energy of each tensor that the tool dumped."""
        path = self.root / "layers.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _get_sample_path(self, directory_name: str, index: int) -> Path:
        return self.root / directory_name / f"{index:06}.npz"

    def _describe_job(self, graph: Graph) -> dict[str, Any]:
        def describe_tensor(name: str) -> dict[str, Any]:
            return {"name": name, "dtype": np.dtype(graph.get_dtype(name)).name, "shape": graph.types[name].shape}

        return {
            "compiler_directory": str(self.compiler_directory),
            "qdq_model": str(self.qdq_model_path) if self.driver.needs_qdq_model else "",
            "inputs": list(map(describe_tensor, graph.inputs)),
            "outputs": list(map(describe_tensor, graph.outputs)),
            "samples": [
                [str(self._get_sample_path(name, index)) for name in ("inputs", "outputs")]
                for index in range(self._sample_count)
            ],
            "layer_sample_count": LAYER_SAMPLE_COUNT,
            "layers_file": str(self.root / "layers.json"),
        }

    def _count_outputs(self) -> int:
        while self._get_sample_path("outputs", self._finished_count).exists():
            self._finished_count += 1
        return self._finished_count

    def _report_simulator_progress(self) -> None:
        if self._count_outputs() == 0 and self.driver.runner_builds:
            progress.report_progress("Running compile.py")
        else:
            progress.report_progress(f"Running {self.driver.simulator}", self._finished_count, self._sample_count)

    def _run_python(self, arguments: Sequence[str | Path], on_poll: Callable[[], None]) -> ProcessResult:
        return run_logged(
            [self.environment.python, *arguments],
            environment=self.environment.variables | {"TMPDIR": str(self.root / "tmp")},
            log_path=self.log_path,
            deadline=self.deadline,
            on_poll=on_poll,
            working_directory=self.build_directory,
        )

    def _check_result(self, step: str, result: ProcessResult) -> None:
        if result.exit_code is None:
            raise InputError(
                f"{step} timed out after {self.deadline.seconds:g} s and was stopped. Increase `timeout`. "
                f"The log is {self.log_path}."
            )
        if result.exit_code != 0:
            raise self._make_error(f"{step} {result.describe_exit()}", result.lines)

    def _make_error(self, problem: str, lines: Sequence[str]) -> InputError:
        sentences = [f"{problem}: {summarize_output(list(lines))}." if lines else f"{problem}."]
        if known := find_known_failure(self.backend_name, list(lines)):
            sentences.append(f"Known cause: {known.cause}. Fix: {known.fix}.")
        return InputError(" ".join([*sentences, f"The log is {self.log_path}."]))


def _restore_shape(array: np.ndarray, shape: Shape | None) -> np.ndarray:
    """`shape` is None if it depends on the data."""
    return array if shape is None else array.reshape(shape)
