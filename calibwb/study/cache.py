"""Job results on disk, so that an interrupted command resumes and a later one reuses the calibration."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from calibwb import __version__
from calibwb.common.atomic_io import write_file_atomically
from calibwb.common.hashing import hash_text
from calibwb.graph.ir import Arrays
from calibwb.study.storage import read_arrays, write_arrays

logger = logging.getLogger(__name__)

_DIGEST_LENGTH = 16
# Part of every file name's hash, so that files of another layout are not read.
_FORMAT = "2"


@dataclass(frozen=True)
class JobCache:
    """The files in `directory`, which belongs to one model and one set of samples."""

    directory: Path

    def get_checkpoint_path(self, key: str) -> Path:
        """Return the file of a result that is kept until `clear_checkpoints`."""
        return self._get_path("partial", key)

    def get_statistics_path(self, key: str) -> Path:
        """Return the file of calibration statistics, which serve every later command."""
        return self._get_path("statistics", key)

    def load_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        path = self.get_checkpoint_path(key)
        if path.exists():
            logger.info("Resuming from the checkpoint %s", path)
            return read_arrays(path)
        arrays = compute()
        with write_file_atomically(path) as temporary:
            write_arrays(temporary, arrays)
        return arrays

    def clear_checkpoints(self) -> None:
        """Delete the checkpoints, and no file with another name."""
        for path in self.directory.glob(f"partial-{'[0-9a-f]' * _DIGEST_LENGTH}.npz"):
            path.unlink()

    def _get_path(self, prefix: str, key: str) -> Path:
        return self.directory / f"{prefix}-{hash_text(__version__ + _FORMAT + key)[:_DIGEST_LENGTH]}.npz"
