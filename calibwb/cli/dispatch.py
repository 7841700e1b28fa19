"""Call a public function in a subprocess, show its progress, and print its result. No large library loads here."""

import json
import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import typer

from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.formatting import replace_control_characters
from calibwb.common.parameters import format_for_cli
from calibwb.common.subprocess_runner import import_public_function, run_in_subprocess

_EXIT_BAD_INPUT = 2
_EXIT_INTERNAL_ERROR = 70
_EXIT_INTERRUPTED = 130
# The options whose values are NAME=VALUE pairs.
_MAPPING_OPTIONS = ("shape", "set", "state")


@dataclass(frozen=True)
class _OutputMode:
    as_json: bool
    verbose: bool
    use_colour: bool


def run_command(name: str, options: dict[str, Any], function: Callable[..., Any] | None = None) -> None:
    """Call the public function `name`, print its result, and exit.

    Args:
        name: The function's name, which also selects the renderer and the exit code.
        options: The function's keywords, and `as_json` and `verbose`. None stands for the default.
        function: A wrapper to call in place of the public function. It returns the same type.
    """
    arguments = {key: value for key, value in options.items() if value is not None}
    mode = _OutputMode(arguments.pop("as_json"), arguments.pop("verbose"), sys.stdout.isatty())
    start_method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    try:
        with _show_progress(enabled=sys.stderr.isatty() and not mode.verbose):
            text, exit_code = run_in_subprocess(
                partial(_call_and_render, name, function, arguments, mode), start_method
            )
    except InputError as error:
        exit_with_input_error(format_for_cli(str(error)), mode.as_json)
    except RuntimeError as error:
        typer.echo(f"{error}\nThis is an internal error in calibwb, not an error in your input.", err=True)
        text = format_error_record(str(error)) if mode.as_json else ""
        exit_code = _EXIT_INTERNAL_ERROR
    except KeyboardInterrupt:
        typer.echo("Stopped. Earlier results are intact.", err=True)
        text = ""
        exit_code = _EXIT_INTERRUPTED
    sys.stdout.write(text)
    raise typer.Exit(exit_code)


def exit_with_input_error(message: str, as_json: bool) -> NoReturn:
    """Print `message` to stderr and, if `as_json`, as a JSON record to stdout."""
    typer.echo(f"Error: {replace_control_characters(message)}", err=True)
    if as_json:
        sys.stdout.write(format_error_record(message))
    raise typer.Exit(_EXIT_BAD_INPUT)


def format_error_record(message: str) -> str:
    return json.dumps({"error": message}) + "\n"


def _call_and_render(
    name: str, function: Callable[..., Any] | None, arguments: dict[str, Any], mode: _OutputMode
) -> tuple[str, int]:
    """Return the text for stdout and the exit code. This runs in the subprocess."""
    if mode.verbose:
        _enable_logging()
    for option in arguments.keys() & _MAPPING_OPTIONS:
        arguments[option] = dict(_parse_pair(option, text) for text in arguments[option])
    public_function = import_public_function(name)
    result = (function or public_function)(**arguments)

    from calibwb.cli.console import ConsoleWriter
    from calibwb.cli.renderers.registry import RENDERERS

    renderer = RENDERERS[name]
    if mode.as_json:
        return result.model_dump_json(context=format_for_cli) + "\n", renderer.get_exit_code(result)
    console = ConsoleWriter(mode.use_colour)
    study = arguments.get("study") or arguments.get("out") or arguments.get("config", "")
    renderer.write_result(console, result.format_messages(format_for_cli), study)
    return console.get_text(), renderer.get_exit_code(result)


def _parse_pair(option: str, text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if option == "state" and not (name and value):
        raise InputError(f"--state {text} must name an output and the input that it feeds. Write it as OUTPUT=INPUT.")
    if not name:
        raise InputError(f"--{option} {text} names no input. Write it as NAME={text}.")
    return name, value


def _enable_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("calibwb")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False


@contextmanager
def _show_progress(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    # No refresh thread, since the process must have one thread when it forks.
    display = Progress(
        console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    task = display.add_task("Starting", total=None)

    def update_display(step: str, done: int, total: int) -> None:
        display.update(task, description=step, completed=done, total=total or 1, refresh=True)

    with display, progress.register_listener(update_display):
        yield
