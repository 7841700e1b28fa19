"""calibwb targets: the profiles, and the basis of each rule."""

from calibwb.common.errors import InputError
from calibwb.common.record import FrozenModel
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import TargetProfile, list_profile_names


class TargetList(FrozenModel):
    """The result of `targets`."""

    targets: list[TargetProfile]


def targets(name: str | None = None, *, chip: str | None = None) -> TargetList:
    """List the built-in profiles, or load one profile.

    Args:
        name: A built-in target or a TOML file. By default every built-in target.
        chip: One of that profile's `chips`. By default the profile's own choice.

    Returns:
        The profiles, each with the differences of its chip applied.

    Raises:
        InputError: The target or the chip is unknown, the file is invalid, or `chip` is given without `name`.
    """
    if name:
        return TargetList(targets=[load_profile(name, chip)])
    if chip:
        raise InputError(f"`chip={chip!r}` needs a target. Name one, as in `targets('rknn', chip='rk3576')`.")
    return TargetList(targets=list(map(load_profile, list_profile_names())))
