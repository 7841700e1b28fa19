"""The calibwb command."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from calibwb import __version__
from calibwb.cli import approval_commands, model_commands, pipeline_commands, study_commands, toolchain_commands
from calibwb.cli.dispatch import format_error_record

_RAW_ARGUMENTS_KEY = "calibwb.arguments"


@contextmanager
def _print_usage_error_as_json(arguments: list[str]) -> Iterator[None]:
    """Print a JSON record for an error of the parser, if "--json" is among the options in `arguments`."""
    try:
        yield
    except typer.TyperException as error:
        if "--json" in takewhile(lambda argument: argument != "--", arguments):
            typer.echo(format_error_record(error.format_message()), nl=False)
        raise


class _CommandGroup(TyperGroup):
    """The root command. Its own options are parsed in `parse_args`, and those of its subcommands in `invoke`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_RAW_ARGUMENTS_KEY] = list(args)
        with _print_usage_error_as_json(ctx.meta[_RAW_ARGUMENTS_KEY]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _print_usage_error_as_json(ctx.meta[_RAW_ARGUMENTS_KEY]):
            return super().invoke(ctx)


app = typer.Typer(cls=_CommandGroup, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

app.command("demo")(model_commands.run_demo)
app.command("import")(model_commands.run_import)
app.command("check")(model_commands.run_check)
app.command("collect")(model_commands.run_collect)
app.command("audit")(model_commands.run_audit)
app.command("targets")(model_commands.run_targets)
app.command("analyze")(study_commands.run_analyze)
app.command("tune")(study_commands.run_tune)
app.command("runs")(study_commands.run_runs)
app.command("export")(study_commands.run_export)
app.command("capture")(study_commands.run_capture)
app.add_typer(toolchain_commands.app, name="toolchain")
app.command("compile")(toolchain_commands.run_compile)
app.command("compare")(approval_commands.run_compare)
app.command("signoff")(approval_commands.run_signoff)
app.command("run")(pipeline_commands.run_pipeline)
app.command("evaluate")(pipeline_commands.run_evaluate)
app.command("sweep")(pipeline_commands.run_sweep)
app.command("dashboard")(study_commands.run_dashboard)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"calibwb {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Collect calibration data in an NPU compiler's layout, simulate INT8, and recover accuracy."""


def main() -> None:
    app(prog_name="calibwb", max_content_width=110)
