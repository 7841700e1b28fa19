"""The commands that install and run a vendor's toolchain."""

from typing import Annotated

import typer

from calibwb.cli.dispatch import run_command
from calibwb.cli.options import Json, Metric, StudyPath, Verbose, create_option

Timeout = Annotated[str | None, create_option("The time limit, in seconds or such as 10m. Default: 1h.")]

app = typer.Typer(no_args_is_help=True, help="Install and list the vendors' public toolchains.")


@app.command("install")
def run_install(
    target: Annotated[str, typer.Argument(help="A target that `calibwb toolchain list` names.")],
    timeout: Timeout = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Install a vendor's pinned packages into an isolated environment in your cache directory."""
    run_command("install_toolchain", locals())


@app.command("list")
def run_list(as_json: Json = False, verbose: Verbose = False) -> None:
    """List the toolchains, with their versions, licences and sizes."""
    run_command("list_toolchains", locals())


def run_compile(
    study: StudyPath,
    python: Annotated[
        str | None, create_option("The Python of an environment that has the vendor's tools.", metavar="PATH")
    ] = None,
    timeout: Timeout = None,
    metric: Metric = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run compile.py, and compare the vendor's simulator with the prediction. Exits 1 if they disagree."""
    run_command("compile", locals())
