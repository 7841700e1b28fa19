"""The studies that the dashboard opened most recently, kept in the user's state directory."""

import json
import logging
import os
from pathlib import Path

from calibwb.common.atomic_io import write_text_atomically
from calibwb.common.errors import InputError
from calibwb.study.paths import StudyPaths

logger = logging.getLogger(__name__)

_MAX_RECENT_STUDIES = 8


def _get_list_path() -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state_directory / "calibwb" / "recent-studies.json"


def list_recent_studies() -> list[Path]:
    """Return the recent studies that still exist, latest first. An unreadable list counts as empty."""
    try:
        paths = [Path(name) for name in json.loads(_get_list_path().read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        logger.debug("No list of recent studies: %s", error)
        return []
    return [path for path in paths if os.access(StudyPaths(path).manifest, os.R_OK)]


def add_recent_study(path: Path) -> None:
    """Move the absolute `path` to the front of the list, unless the state directory is read-only."""
    paths = list(dict.fromkeys([path, *list_recent_studies()]))[:_MAX_RECENT_STUDIES]
    try:
        write_text_atomically(_get_list_path(), json.dumps(list(map(str, paths)), indent=1))
    except InputError as error:
        logger.info("The list of recent studies was not updated: %s", error)
