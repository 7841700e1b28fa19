"""calibwb toolchain: install and list the vendors' public toolchains."""

from calibwb.common.errors import InputError
from calibwb.common.record import FrozenModel
from calibwb.profiles.loader import load_profile
from calibwb.toolchains.driver import load_driver
from calibwb.toolchains.installer import Toolchain, install_recipe
from calibwb.toolchains.process import Deadline
from calibwb.toolchains.recipe import list_recipe_names, load_recipe


class ToolchainStatus(FrozenModel):
    """One installable toolchain. `python` is its interpreter, or empty if it is not installed."""

    target: str
    title: str
    version: str
    licence: str
    size_gb: float
    installed: bool
    python: str


class ToolchainList(FrozenModel):
    """Every toolchain that `install_toolchain` can install."""

    toolchains: list[ToolchainStatus]


def install_toolchain(target: str, *, timeout: float | str = 3600) -> ToolchainStatus:
    """Install a vendor's pinned public packages into an isolated environment in the user's cache.

    Args:
        target: A target that `list_toolchains` names, or a profile with the same compiler.
        timeout: The limit for all steps, in seconds or as a duration such as '10m'.

    Returns:
        The toolchain's status, with its licence. A toolchain that is already installed is left unchanged.

    Raises:
        InputError: If the target has no public toolchain, or the installation fails or times out.
    """
    deadline = Deadline.parse(timeout)
    driver = load_driver(load_profile(target).require_onnx_support().compiler)
    if driver.uses_own_python:
        raise InputError(f"'{target}' needs no installation: calibwb includes {driver.tool}. Run `compile(STUDY)`.")
    if not driver.recipe:
        raise InputError(
            f"calibwb cannot install the toolchain of '{target}'; it installs {', '.join(list_recipe_names())}. "
            f"Install {driver.tool} as its vendor describes, then run `compile(STUDY, python=PATH)`."
        )
    return _get_status(install_recipe(load_recipe(driver.recipe), deadline))


def list_toolchains() -> ToolchainList:
    """List the installable toolchains, without using the network.

    Returns:
        The version, licence, size and installation status of each.
    """
    return ToolchainList(toolchains=[_get_status(Toolchain(load_recipe(name))) for name in list_recipe_names()])


def _get_status(toolchain: Toolchain) -> ToolchainStatus:
    recipe = toolchain.recipe
    return ToolchainStatus(
        target=recipe.name,
        title=recipe.title,
        version=recipe.version,
        licence=recipe.licence,
        size_gb=recipe.size_gb,
        installed=toolchain.is_installed,
        python=str(toolchain.python) if toolchain.is_installed else "",
    )
