"""Pinned install recipes, as data: one TOML file for each toolchain."""

from pathlib import Path

from calibwb.common.errors import make_unknown_name_error
from calibwb.common.record import FrozenModel, read_toml

_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
# Libraries that any toolchain may import send telemetry by default, and users' models are confidential.
TELEMETRY_OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NNCF_CI": "1",
}


class InstallRecipe(FrozenModel):
    """How to install one toolchain.

    Attributes:
        python_version: The interpreter's major and minor version, such as "3.11".
        packages: Requirements that pip installs with their dependencies.
        packages_without_dependencies: Requirements whose declared dependencies `packages` replaces.
        modules: What must import before the installation counts as complete.
        platforms: The supported values of "{sys.platform}-{platform.machine()}".
        variables: Environment variables for the toolchain's processes, in addition to `TELEMETRY_OFF`.
    """

    name: str
    title: str
    version: str
    licence: str
    size_gb: float
    python_version: str
    packages: list[str]
    packages_without_dependencies: list[str] = []
    modules: list[str]
    platforms: list[str] = ["linux-x86_64"]
    variables: dict[str, str] = {}

    @property
    def constraints_path(self) -> Path:
        """The pip constraints file that pins the indirect dependencies. A recipe need not have one."""
        return _RECIPE_DIRECTORY / f"{self.name}.constraints.txt"


def list_recipe_names() -> list[str]:
    """Return the targets that have a public toolchain."""
    return sorted(file.stem for file in _RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(name: str) -> InstallRecipe:
    """Return the built-in recipe of target `name`."""
    if name.lower() not in list_recipe_names():
        raise make_unknown_name_error("installable toolchain", name, list_recipe_names())
    path = _RECIPE_DIRECTORY / f"{name.lower()}.toml"
    return InstallRecipe.parse({"name": path.stem} | read_toml(path), str(path))
