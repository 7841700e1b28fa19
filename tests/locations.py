"""Directories that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = ROOT / "tests" / "stored"
