"""Read calibwb.toml. The keys of a step's table are the keyword parameters of that step's function."""

import inspect
import json
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

import calibwb
from calibwb.approval.policy import SignoffPolicy, load_policy
from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.parameters import ParameterReference, parse_reference, replace_references
from calibwb.common.record import FrozenModel, read_toml

Options = dict[str, Any]

_STEPS = ("collect", "tune", "compile")


class RunConfig(FrozenModel):
    """The contents of calibwb.toml. `compile` is None unless the file has that table."""

    model: str = Field(min_length=1)
    data: str = Field(min_length=1)
    out: str = Field(min_length=1)
    target: str | None = None
    collect: Options = {}
    tune: Options = {}
    compile: Options | None = None
    policy: Options = {}


def read_config(path: Path) -> RunConfig:
    """Return the file's contents. `check_options` validates its tables, which needs the steps' imports."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Write a TOML file with the keys model, data, out and target.")
    values = _expand_paths(read_toml(path), path)
    for key in values.keys() - RunConfig.model_fields.keys():
        tables = {step: _list_keywords(getattr(calibwb, step)) for step in _STEPS}
        tables["policy"] = dict.fromkeys(SignoffPolicy.model_fields)
        if table := next((name for name, keys in tables.items() if key in keys), None):
            raise InputError(f"{path}: '{key}' belongs in the table [{table}]. Move it there.")
        raise InputError(f"{path}: {make_unknown_name_error('key', key, RunConfig.model_fields)}")
    config = RunConfig.parse(values, str(path))
    if config.target and "target" in config.collect:
        raise InputError(f"{path} has 'target' both at the top and in [collect]. Remove one.")
    return config


def _expand_paths(value: Any, path: Path) -> Any:
    """Return the TOML `value` with "~/" at the start of each string replaced by the home directory."""
    if isinstance(value, dict):
        return {key: _expand_paths(item, path) for key, item in value.items()}
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{path}: {_format_value(value)} contains a null character. Remove it.")
    return str(Path(value).expanduser()) if isinstance(value, str) and value.startswith("~/") else value


def check_options(config: RunConfig, path: Path) -> None:
    """Raise InputError for an unknown key or a value of the wrong type in any table, before any step runs."""
    for step in _STEPS:
        annotations = _list_keywords(getattr(calibwb, step))
        for key, value in (getattr(config, step) or {}).items():
            if key not in annotations:
                raise InputError(f"{path}, [{step}]: {make_unknown_name_error('key', key, annotations)}")
            adapter = TypeAdapter(annotations[key], config=ConfigDict(arbitrary_types_allowed=True))
            try:
                adapter.validate_python(value, strict=True)
            except ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise InputError(f"{path}, [{step}]: {key} = {_format_value(value)} is invalid. {reason}.") from error
    load_policy(path)


def _list_keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each keyword-only parameter."""
    annotations = typing.get_type_hints(function)
    parameters = inspect.signature(function).parameters.values()
    return {item.name: annotations[item.name] for item in parameters if item.kind is item.KEYWORD_ONLY}


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_format_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


@contextmanager
def attribute_errors(path: Path, step: str) -> Iterator[None]:
    """Name the file and the step in an InputError, and spell its parameters as TOML keys."""

    def format_reference(reference: ParameterReference) -> str:
        pairs = reference.keywords.items()
        return ", ".join(f"'{key}'" if value is None else f"{key} = {_format_value(value)}" for key, value in pairs)

    try:
        yield
    except InputError as error:
        # The odd parts are the texts in backticks. A call stays one, for each interface to spell.
        parts = str(error).split("`")
        for index in range(1, len(parts) - 1, 2):
            reference = parse_reference(parts[index])
            quoted = f"`{parts[index]}`"
            parts[index] = quoted if reference and reference.function else replace_references(quoted, format_reference)
        raise InputError(f"{path}, {step}: {''.join(parts)}") from error
