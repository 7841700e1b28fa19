"""The base of every setting, result and stored record."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, SerializationInfo, ValidationError

from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error

_omits_timestamps: ContextVar[bool] = ContextVar("omits_timestamps", default=False)


def _serialize_message(message: str, info: SerializationInfo) -> str:
    return info.context(message) if info.context else message


# Text that may refer to parameters (see parameters.py). A serialization context is a function that respells them.
Message = Annotated[str, PlainSerializer(_serialize_message)]


class FrozenModel(BaseModel):
    """An immutable, typed record that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return self.model_copy(update=changes)

    def format_messages(self, format_message: Callable[[str], str]) -> Self:
        """Return a copy in which `format_message` is applied to every `Message` field, nested ones included."""
        return self.model_validate_json(self.model_dump_json(context=format_message))

    @classmethod
    def parse(cls, values: dict[str, Any], source: str) -> Self:
        """Validate `values`. An InputError names `source` and the first invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(str(part) for part in detail["loc"])
            if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
                raise InputError(f"{source}: {make_unknown_name_error('key', key, cls.model_fields)}") from error
            reason = detail["msg"].removeprefix("Value error, ")
            location = f"{source}: {key!r}" if key else source
            raise InputError(f"{location}: {reason}. Correct it and try again.") from error


def read_toml(path: str | Path) -> dict[str, Any]:
    """Return the parsed TOML file at `path`."""
    with wrap_as_input_error(f"Cannot read {path}", "Give the path of a valid TOML file saved as UTF-8."):
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))


def format_utc_timestamp() -> str:
    """Return the current UTC time in the format that records store, or "" inside `omit_timestamps`."""
    return "" if _omits_timestamps.get() else datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


@contextmanager
def omit_timestamps() -> Iterator[None]:
    """Write records without their time, so that the same inputs give the same bytes."""
    token = _omits_timestamps.set(True)
    try:
        yield
    finally:
        _omits_timestamps.reset(token)
