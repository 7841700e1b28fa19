"""The limits that a run must meet to pass. In a policy file, `false` disables a gate."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Strict

from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.record import FrozenModel, read_toml
from calibwb.metrics.tasks import TaskSpec


def _convert_false_to_none(value: Any) -> Any:
    return None if value is False else value


_MAX_VALUE = 10**9
_DEFAULT_CENTRED_DB = 20.0
_DERIVED_KEY = "is_default_db_stated"
Limit = Annotated[Annotated[float, Strict()] | None, BeforeValidator(_convert_false_to_none)]


class SignoffPolicy(FrozenModel):
    """A loss is in percent for an error such as MAE, and in points for a score such as accuracy.

    `is_default_db_stated` is no key of a policy file. It records that the file sets `min_centred_db` to its default.
    """

    metric: str | None = None
    max_metric_loss: Limit = 1.0
    min_centred_db: Limit = _DEFAULT_CENTRED_DB
    min_channel_db: Limit = None
    min_worst_samples_db: Limit = None
    worst_share: float = Field(default=0.05, gt=0, le=0.5)
    max_slice_loss: Limit = None
    min_slice_samples: int = Field(default=20, ge=3)
    min_samples: int = Field(default=100, ge=0)
    allow_errors: bool = False
    is_default_db_stated: bool = False

    @property
    def gates_all_sqnr(self) -> bool:
        """Whether `min_centred_db` was stated, and so applies also to the outputs that the task metric judges."""
        return self.is_default_db_stated or self.min_centred_db != _DEFAULT_CENTRED_DB


def load_policy(path: str | Path | None, task: TaskSpec | None = None) -> SignoffPolicy:
    """Return the policy in the TOML file `path`. Keys that it omits have the defaults of `task`."""
    task_defaults = task.definition.default_policy if task else {}
    file_values = read_toml(path) if path else {}
    if {"model", "data"} <= file_values.keys():
        # The file of `run`, whose limits are in one table.
        file_values = file_values.get("policy", {})
        if not isinstance(file_values, dict):
            raise InputError(f"{path}: 'policy' must be a table of limits. Write it as [policy].")
    if _DERIVED_KEY in file_values:
        raise make_unknown_name_error("key", _DERIVED_KEY, SignoffPolicy.model_fields.keys() - {_DERIVED_KEY})
    policy = SignoffPolicy.parse(task_defaults | file_values, str(path))
    # The bound applies to policy files only, so that every stored report still loads.
    for key, value in policy:
        if isinstance(value, int | float) and abs(value) > _MAX_VALUE:
            raise InputError(f"{path}: '{key}' exceeds {_MAX_VALUE:,} in magnitude. Give a smaller number.")
    return policy.replace(is_default_db_stated=file_values.get("min_centred_db") == _DEFAULT_CENTRED_DB)
