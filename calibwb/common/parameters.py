"""References to parameters and public functions inside messages, and each interface's spelling of them.

The library writes a reference as Python in backticks: `holdout`, `holdout=300` or `analyze("study", method="mse")`.
An upper-case name, as in `holdout=N`, is a placeholder. A Python caller reads the message unchanged.
"""

import ast
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# The parameters and functions whose CLI name is not their Python name.
_CLI_FLAGS = {"overrides": "--override", "layers": "--layer"}
_CLI_COMMANDS = {
    "import_model": "import",
    "capture_study": "capture",
    "verify": "signoff --verify",
    "install_toolchain": "toolchain install",
    "list_toolchains": "toolchain list",
}
# The list parameters whose flag is repeated for each item. Any other list is joined by commas.
_REPEATED_PARAMETERS = ("overrides", "layers", "scale", "zero_point")


@dataclass(frozen=True)
class ParameterReference:
    """A call of `function`, or parameters alone if it is empty. A parameter without a value maps to None."""

    function: str = ""
    arguments: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)


def parse_reference(source: str) -> ParameterReference | None:
    """Return the reference that `source` spells, or None if it is other text."""
    if re.fullmatch(r"[a-z][a-z_]*", source):
        return ParameterReference(keywords={source: None})
    is_assignment = re.match(r"[a-z][a-z_]*=", source)
    try:
        call = ast.parse(f"_({source})" if is_assignment else source, mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        arguments = [_evaluate_literal(argument) for argument in call.args]
        keywords = {str(keyword.arg): _evaluate_literal(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        return None
    return ParameterReference("" if is_assignment else call.func.id, arguments, keywords)


def _evaluate_literal(node: ast.expr) -> Any:
    return ast.literal_eval(_PlaceholderQuoter().visit(node))


class _PlaceholderQuoter(ast.NodeTransformer):
    """Replaces each name by a string, so that a placeholder may also be an item of a list or dict."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(node.id)


def replace_references(message: str, format_reference: Callable[[ParameterReference], str]) -> str:
    """Return `message` with each reference replaced by `format_reference` of it."""

    def replace_match(match: re.Match[str]) -> str:
        reference = parse_reference(match[1])
        return format_reference(reference) if reference else match[0]

    return re.sub(r"`([^`]+)`", replace_match, message)


def format_for_cli(message: str) -> str:
    """Return `message` with its references as flags and commands."""
    return replace_references(message, format_command_line)


def format_command_line(reference: ParameterReference) -> str:
    """Return `reference` as shell words."""
    words = []
    if reference.function:
        words = ["calibwb", *_CLI_COMMANDS.get(reference.function, reference.function).split()]
    words += map(str, reference.arguments)
    for name, value in reference.keywords.items():
        words += _format_flag(name, value)
    return shlex.join(words)


def _format_flag(name: str, value: Any) -> list[str]:
    flag = _CLI_FLAGS.get(name, "--" + name.replace("_", "-"))
    if value is None or value is True:
        return [flag]
    if value is False:
        return [flag.replace("--", "--no-", 1)]
    if isinstance(value, dict):
        values = [f"{key}={_join_items(item)}" for key, item in value.items()]
    elif isinstance(value, list) and name in _REPEATED_PARAMETERS:
        values = [str(item) for item in value]
    else:
        values = [_join_items(value)]
    return [word for item in values for word in (flag, item)]


def _join_items(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
