"""Describe calibwb's public interface as a flat mapping from an item to its default value.

Running this file with a release on the path prints that release's snapshot for tests/stored/.
"""

import inspect
import json
import typing

import pydantic
import typer

import calibwb
from calibwb.cli.main import app


def get_public_functions():
    return {name: getattr(calibwb, name) for name in calibwb.__all__ if name != "InputError"}


def get_field_types(annotation):
    """Yield every pydantic model and Literal inside a type annotation."""
    is_model = inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel)
    if is_model or typing.get_origin(annotation) is typing.Literal:
        yield annotation
        return
    for argument in typing.get_args(annotation):
        yield from get_field_types(argument)


def describe_record(annotation, prefix):
    """Return the JSON fields below `prefix`, which are also attributes and TOML keys, and their literal values."""
    items = {}
    for field_type in get_field_types(annotation):
        if typing.get_origin(field_type) is typing.Literal:
            items |= {f"{prefix}={value}": None for value in typing.get_args(field_type)}
            continue
        for name, field in field_type.model_fields.items():
            assert field.serialization_alias in (None, name)
            items[f"{prefix}.{name}"] = None
            items |= describe_record(field.annotation, f"{prefix}.{name}")
            if name == "compiler":
                profiles = calibwb.targets().targets
                items |= {f"{prefix}.{name}={profile.compiler}": None for profile in profiles}
    return items


def describe_function(name, function):
    items = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        is_required = parameter.default is parameter.empty
        items[f"python {name}({parameter.name})"] = "required" if is_required else repr(parameter.default)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            items[f"python {name} position {index}"] = parameter.name
    return items


def describe_command(name, command):
    items = {}
    for index, parameter in enumerate(command.params):
        default = "required" if parameter.required else repr(parameter.default)
        if parameter.param_type_name == "argument":
            items[f"cli {name} argument {index}"] = default
            continue
        for flag in (*parameter.opts, *parameter.secondary_opts):
            items[f"cli {name} {flag}"] = f"{default}, nargs={parameter.nargs}, multiple={parameter.multiple}"
    return items


def describe_interface():
    items = {}
    for name, function in get_public_functions().items():
        items |= describe_function(name, function)
        if name not in ("demo", "decide"):
            items |= describe_record(typing.get_type_hints(function)["return"], f"json {name}")
    for name in typing.get_type_hints(calibwb.demo)["return"].model_fields:
        items[f"json demo.{name}"] = None
    for name, command in typer.main.get_command(app).commands.items():
        items |= describe_command(name, command)
    return items


if __name__ == "__main__":
    print(json.dumps(describe_interface(), indent=0))
