"""Every parameter reference in a library message names a public parameter, and has a valid CLI spelling."""

import ast
import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import calibwb
from calibwb.cli.main import app
from calibwb.common.parameters import format_command_line, format_for_cli, parse_reference

PACKAGE_DIRECTORY = Path(calibwb.__file__).parent
INTERFACE_PACKAGES = ("cli", "ui")
# Only `capture` has these, and no command calls it.
PYTHON_ONLY_PARAMETERS = {"inputs", "only"}
# The value that stands for each replacement field of an f-string.
FIELD_VALUE = "0"


def list_strings(source):
    """Return (line number, text) for each string and f-string in `source`, except docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    ignored = {node.value for node in nodes if isinstance(node, ast.Expr)}
    ignored |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    strings = []
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            parts = (part.value if isinstance(part, ast.Constant) else FIELD_VALUE for part in node.values)
            strings.append((node.lineno, "".join(parts)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in ignored:
            strings.append((node.lineno, node.value))
    return strings


def list_commands(command, name="calibwb"):
    """Return the flags of each command below `command`, by its command line."""
    if hasattr(command, "commands"):
        children = (list_commands(child, f"{name} {child_name}") for child_name, child in command.commands.items())
        return {key: flags for child in children for key, flags in child.items()}
    return {name: {flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]}}


@pytest.fixture(scope="module")
def flags_by_command():
    return list_commands(typer.main.get_command(app))


@pytest.fixture(scope="module")
def parameters_by_function():
    members = {name: getattr(calibwb, name) for name in calibwb.__all__}
    return {name: set(inspect.signature(item).parameters) for name, item in members.items() if inspect.isfunction(item)}


def find_reference_error(text, parameters_by_function, flags_by_command):
    """Return why `text`, found in backticks, is an invalid reference, or None."""
    reference = parse_reference(text)
    if reference is None:
        return "is not valid reference syntax" if re.match(r"[a-z_]+[=(]", text) else None
    if reference.function and reference.function not in parameters_by_function:
        return "names no public function"
    all_parameters = set().union(*parameters_by_function.values())
    if reference.keywords.keys() - parameters_by_function.get(reference.function, all_parameters):
        return "names no public parameter"
    if reference.keywords.keys() & PYTHON_ONLY_PARAMETERS:
        return None
    command_line = format_command_line(reference)
    flags = set().union(*flags_by_command.values())
    if reference.function:
        matches = [name for name in flags_by_command if f"{command_line} ".startswith(f"{name} ")]
        if not matches:
            return "has no CLI command"
        flags = flags_by_command[matches[0]]
    if {word for word in shlex.split(command_line) if word.startswith("--")} - flags:
        return "has no CLI flag"
    return None


def test_library_references_are_valid(parameters_by_function, flags_by_command):
    references = [
        (f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}", text)
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if path.relative_to(PACKAGE_DIRECTORY).parts[0] not in INTERFACE_PACKAGES
        for line_number, string in list_strings(path.read_bytes())
        for text in re.findall(r"`([^`]+)`", string)
    ]
    assert len(references) > 20
    errors = [
        f"{location}: `{text}` {error}"
        for location, text in references
        if (error := find_reference_error(text, parameters_by_function, flags_by_command))
    ]
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("runs('study', use='tuned')", None),
        ("overwrite=", "is not valid reference syntax"),
        ("quantize('study')", "names no public function"),
        ("hold_out=300", "names no public parameter"),
        ("runs('study', budget='10%')", "names no public parameter"),
        ("example_inputs", "has no CLI flag"),
    ],
)
def test_invalid_reference_is_detected(parameters_by_function, flags_by_command, text, expected):
    assert find_reference_error(text, parameters_by_function, flags_by_command) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `overwrite=True` or `out`.", "Set --overwrite or --out."),
        ("`add_layers=False`", "--no-add-layers"),
        ("`overrides=['a=16', 'b*=16']`", "--override a=16 --override 'b*=16'"),
        ("`set={'x': VALUE}`", "--set x=VALUE"),
        ("`shape={'x': '1,N,8'}`", "--shape x=1,N,8"),
        ("`runs('my study', use='tuned', layer_names=FILE)`", "calibwb runs 'my study' --use tuned --layer-names FILE"),
        ("`pip install x` and `Conv`", "`pip install x` and `Conv`"),
    ],
)
def test_references_are_spelled_as_flags(message, expected):
    assert format_for_cli(message) == expected
