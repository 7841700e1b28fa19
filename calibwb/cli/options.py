"""The options and arguments that several commands share."""

from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Log each step and decision to stderr.")]
StudyPath = Annotated[str, typer.Argument(metavar="STUDY", help="A directory created by collect.", show_default=False)]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]


def create_option(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, show_default=False)


Target = Annotated[str, typer.Option(help="A target's name, or a profile's TOML file.")]
Chip = Annotated[str | None, create_option("The target's chip, such as rk3576. `calibwb targets NAME` lists them.")]
RunName = Annotated[str | None, create_option("A run other than the current one.", "--run", metavar="RUN")]
Shapes = Annotated[list[str] | None, create_option("Fix an input's shape; repeatable.", metavar="NAME=1,3,224,224")]
Constants = Annotated[list[str] | None, create_option("Make an input a constant; repeatable.", metavar="NAME=VALUE")]
Metric = Annotated[
    str | None, create_option("Your own metric: a per-sample function, or a class.", metavar="FILE.py:NAME")
]
Baseline = Annotated[str | None, create_option("A study that summary.md compares the result with.", metavar="STUDY")]
Overwrite = Annotated[
    bool, create_option("Replace a destination that calibwb did not write, or that was edited since.", "--overwrite")
]
