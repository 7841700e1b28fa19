"""Read a target's profile from a built-in or a user's TOML file."""

from pathlib import Path
from typing import Any

from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.record import read_toml
from calibwb.profiles.schema import PROFILE_DIRECTORY, TargetProfile, list_profile_names

Table = dict[str, Any]


def load_profile(target: str | Path | TargetProfile, chip: str | None = None) -> TargetProfile:
    """Return a built-in profile by name, or a user's from a TOML file, which may extend a built-in one with `base`.

    Args:
        target: A built-in name, the path of a TOML file, or a loaded profile.
        chip: One of the profile's `[chips.NAME]` tables, whose keys replace the profile's. By default its `chip` key.

    Raises:
        InputError: The target or the chip is unknown, or the file is invalid.
    """
    if isinstance(target, TargetProfile):
        if chip and chip.lower() != target.chip:
            raise InputError(f"`chip={chip!r}` cannot change a loaded profile. Give `target` as a name or a TOML file.")
        return target
    path = Path(target) if str(target).lower().endswith(".toml") else _get_built_in_path(str(target))
    tables = _read_with_bases(path)
    chip_tables = [_get_chip_tables(table, path) for table in tables]
    chips = list(dict.fromkeys(name for by_name in chip_tables for name in by_name))
    default_chip = next((str(table["chip"]) for table in reversed(tables) if "chip" in table), next(iter(chips), ""))
    selected = (chip or default_chip).lower()
    if selected and not chips:
        raise InputError(f"The target {path.stem} has no choice of chips, so not '{selected}'. Leave `chip` out.")
    if selected and selected not in chips:
        raise InputError(f"The target {path.stem} has no chip '{chip or selected}'. Choose from: {', '.join(chips)}.")
    values: Table = {}
    for table, by_name in zip(tables, chip_tables, strict=True):
        values = _merge_tables(_merge_tables(values, table), by_name.get(selected, {}))
    return TargetProfile.parse(values | {"chip": selected, "chips": chips}, str(target))


def load_compiler_profile(profile: TargetProfile) -> TargetProfile:
    """Return the built-in profile of `profile.compiler`, for `profile.chip` if that is one of its chips."""
    built_in = load_profile(profile.compiler)
    return load_profile(profile.compiler, profile.chip) if profile.chip in built_in.chips else built_in


def _get_built_in_path(name: str) -> Path:
    if name.lower() not in list_profile_names():
        raise make_unknown_name_error("target", name, list_profile_names())
    return PROFILE_DIRECTORY / f"{name.lower()}.toml"


def _read_with_bases(path: Path) -> list[Table]:
    """Return the contents of `path`, preceded by those of the built-in profiles that it extends."""
    table = {"name": path.stem, "title": path.stem} | read_toml(path)
    bases = _read_with_bases(_get_built_in_path(str(table.pop("base")))) if "base" in table else []
    return [*bases, table]


def _get_chip_tables(table: Table, path: Path) -> dict[str, Table]:
    chips = table.get("chips", {})
    if not isinstance(chips, dict) or not all(isinstance(value, dict) for value in chips.values()):
        raise InputError(f"{path}: 'chips' must hold one table for each chip, such as [chips.rk3588].")
    return {name.lower(): value for name, value in chips.items()}


def _merge_tables(base: Table, changes: Table) -> Table:
    """Return `base` with `changes`. A changed rule loses the basis that `base` states for it."""
    stated = changes.get("basis", {})
    if not isinstance(stated, dict) or not isinstance(base.get("basis", {}), dict):
        return base | changes
    inherited = {rule: basis for rule, basis in base.get("basis", {}).items() if rule not in changes}
    return base | changes | {"basis": inherited | stated}
