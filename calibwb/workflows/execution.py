"""Parse the parameters that determine where and how a workflow runs a model."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

from calibwb.common.errors import InputError
from calibwb.common.plugins import load_user_function
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.metrics.tasks import UserMetric

_UNIT_BYTES = {"": 2**30, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_execution_config(
    device: str, memory: str | float | None, batch: int | None, cluster: str | None
) -> ExecutionConfig:
    """Return the validated configuration. A `memory` without a unit is in GiB."""
    if batch is not None and batch < 1:
        raise InputError(f"`batch={batch!r}` is too small. Give 1 or more.")
    return ExecutionConfig(device, None if memory is None else _parse_byte_count(memory), batch, cluster)


def load_metric_function(metric: str | UserMetric | None) -> UserMetric | None:
    """Import `metric` if it is a name such as "file.py:function", else return it unchanged."""
    return load_user_function(metric) if isinstance(metric, str) else metric


@contextmanager
def freeze_garbage_collector() -> Iterator[None]:
    """Exclude existing objects from garbage collection: scanning torch's takes a tenth of a small model's run."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _parse_byte_count(memory: str | float) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)i?b?", str(memory).lower())
    if not match:
        raise InputError(f"`memory={memory!r}` is not understood. Write it as 4GB or 500MB.")
    number, unit = match.groups()
    return int(float(number) * _UNIT_BYTES[unit])
