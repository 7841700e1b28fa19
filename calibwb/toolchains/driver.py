"""What a backend's compile.py produces and how its simulator is run, as data: one TOML file for each backend."""

from pathlib import Path

from calibwb.common.record import FrozenModel, read_toml

_DRIVER_DIRECTORY = Path(__file__).parent / "drivers"
_RUNNER_DIRECTORY = Path(__file__).parent / "runners"


class ToolDriver(FrozenModel):
    """How `compile` drives one backend. runners/__init__.py specifies the runner's protocol.

    Attributes:
        tool: The name of the vendor's tool, for messages and reports.
        distribution: The Python distribution whose version is the tool's.
        recipe: The install recipe that provides the tool, if it is public.
        uses_own_python: Whether calibwb's own dependencies include the tool.
        artifacts: Glob patterns below the build directory. The first match is the artifact, and the rest are kept too.
        optional_programs: Programs that compile.py starts and the recipe lacks. If compile.py fails, and its last line
            of output names one that is not on PATH, the build counts as partial and continues.
        partial_artifacts: What replaces `artifacts` in a partial build. The runner may write these.
        runner: The script in runners/ that runs the simulator, if there is one.
        simulator: The simulator's name, as the subject of a sentence.
        runner_builds: Whether the runner executes compile.py itself, because the simulator needs that process's state.
        dumps_layers: Whether the runner writes `layers_file`.
        needs_qdq_model: Whether the simulator runs calibwb's Q/DQ model, in place of the output of compile.py.
    """

    tool: str
    distribution: str = ""
    recipe: str = ""
    uses_own_python: bool = False
    artifacts: list[str]
    optional_programs: list[str] = []
    partial_artifacts: list[str] = []
    runner: str = ""
    simulator: str = ""
    runner_builds: bool = False
    dumps_layers: bool = False
    needs_qdq_model: bool = False

    @property
    def runner_path(self) -> Path:
        return _RUNNER_DIRECTORY / self.runner


def load_driver(backend_name: str) -> ToolDriver:
    """Return the driver of the backend `backend_name`."""
    path = _DRIVER_DIRECTORY / f"{backend_name}.toml"
    return ToolDriver.parse(read_toml(path), str(path))
