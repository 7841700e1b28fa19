"""The commands that create, export and show runs. Their parameters have the names of the functions' keywords."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from calibwb.cli.dispatch import exit_with_input_error, run_command
from calibwb.cli.options import Json, Metric, Overwrite, RunName, StudyPath, Verbose, create_option
from calibwb.study.paths import StudyPaths

Overrides = Annotated[
    list[str] | None,
    create_option(
        "Set layers to 8, 16, float, w16, a method or LOW:HIGH; repeatable.", "--override", metavar="PATTERN=VALUE"
    ),
]
Placement = Annotated[
    str | None,
    create_option("Quantize all tensors between layers, or only the inputs of weighted ones.", metavar="all|weighted"),
]
ActivationBits = Annotated[
    int | None, create_option("16 gives every activation the target's 16-bit type: W8A16.", metavar="8|16")
]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Memory = Annotated[str | None, create_option("Choose the batch size to stay under this, such as 4GB.")]
BatchSize = Annotated[int | None, create_option("The batch size. It does not change the results.")]
LayerNames = Annotated[
    str | None, create_option("A JSON file that maps raised layers to the compiler's names.", metavar="FILE")
]
Cluster = Annotated[str | None, create_option("A Dask scheduler to send the samples to.", metavar="ADDRESS")]


def run_analyze(
    study: StudyPath,
    method: Annotated[str | None, create_option("minmax (default), percentile, entropy or mse.")] = None,
    name: Annotated[
        str | None, create_option("Keep it as an experiment, without making it current.", metavar="RUN")
    ] = None,
    percentile: Annotated[float | None, create_option("For the percentile method. Default: 99.99.")] = None,
    overrides: Overrides = None,
    recipe: Annotated[str | None, create_option("A TOML file of these settings; options take priority.")] = None,
    base: Annotated[str | None, create_option("Start from this run's model and recipe.", metavar="RUN")] = None,
    weights: Annotated[
        str | None, create_option("One weight scale per tensor or per channel.", metavar="tensor|channel")
    ] = None,
    activations: Annotated[
        str | None, create_option("The same for activations, where the target allows.", metavar="tensor|channel")
    ] = None,
    weight_bits: Annotated[int | None, create_option("The number of bits that weights use.", metavar="7|8")] = None,
    activation_bits: ActivationBits = None,
    zero_point: Annotated[
        bool | None, create_option("Asymmetric or symmetric activations.", "--zero-point/--no-zero-point")
    ] = None,
    placement: Placement = None,
    target: Annotated[str | None, create_option("Simulate another target, as a named experiment.")] = None,
    layer_names: LayerNames = None,
    metric: Metric = None,
    device: Device = "cpu",
    memory: Memory = None,
    batch: BatchSize = None,
    cluster: Cluster = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Simulate INT8, and show each layer's error against FP32."""
    run_command("analyze", locals())


def run_tune(
    study: StudyPath,
    budget: Annotated[
        str | None,
        create_option(
            "What 16-bit tensors may cost: 10% of the activations, bytes:10% more bytes moved, or macs:10% of the "
            "MACs. Default: 0."
        ),
    ] = None,
    goal: Annotated[
        str | None,
        create_option(
            "Raise the fewest layers that reach this SQNR, or a loss such as top1:0.5%, on validation data.",
            metavar="DB|METRIC:LOSS",
        ),
    ] = None,
    activation_bits: ActivationBits = None,
    name: Annotated[str | None, create_option("The new run's name. Default: tuned.", metavar="RUN")] = None,
    overrides: Overrides = None,
    placement: Placement = None,
    any_ranges: Annotated[
        bool, create_option("Tune ranges even if the target cannot import them.", "--any-ranges")
    ] = False,
    add_layers: Annotated[
        bool, typer.Option(help="Allow layers to be added, split or widened where that gains.")
    ] = True,
    effort: Annotated[str, typer.Option(metavar="fast|default|max", help="How long to search and train.")] = "default",
    time_limit: Annotated[str | None, typer.Option(metavar="10m", help="End the search after this time.")] = None,
    layer_names: LayerNames = None,
    metric: Metric = None,
    device: Device = "cpu",
    memory: Memory = None,
    batch: BatchSize = None,
    cluster: Cluster = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Search for a more accurate model and recipe. It becomes the current run unless that one is better."""
    run_command("tune", locals())


def run_runs(
    study: StudyPath,
    diff: Annotated[tuple[str, str] | None, create_option("Compare two runs, sample by sample.", metavar="A B")] = None,
    use: Annotated[str | None, create_option("Make a run current, and write compiler/ from it.", metavar="RUN")] = None,
    layer_names: LayerNames = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List runs, compare two, or choose the current one."""
    run_command("runs", locals())


def run_export(
    study: StudyPath,
    out: Annotated[str | None, create_option("Where to write. Default: in STUDY/exports/.")] = None,
    format: Annotated[
        str,
        typer.Option(
            help="qdq, warboy-ranges, aimet-encodings, tensorrt-cache, ort-overrides, precision-list or device-inputs."
        ),
    ] = "qdq",
    run: RunName = None,
    version: Annotated[
        str | None, create_option("The version of AIMET's encodings (0.6.1 or 1.0.0) or of TensorRT (8600).")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a Q/DQ model, a vendor's ranges file, or inputs for a device."""
    run_command("export", locals())


def run_capture(
    study: StudyPath,
    layers: Annotated[
        list[str], create_option("A layer's name or a pattern; repeatable.", "--layer", metavar="PATTERN")
    ],
    out: Annotated[str, create_option("The .npz file to write.")],
    samples: Annotated[int, typer.Option(help="The number of held-out samples.")] = 8,
    run: RunName = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Save the FP32 and INT8 outputs of selected layers."""
    run_command("capture_study", locals())


def run_dashboard(
    study: Annotated[str, typer.Argument(help="A study to open.", show_default=False)] = "",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on the loopback address.")] = 8501,
    as_json: Json = False,
) -> None:
    """Open the dashboard."""
    if study and not StudyPaths(Path(study)).manifest.is_file():
        message = f"{study} is not a study. Create one with collect, or run calibwb dashboard alone."
        exit_with_input_error(message, as_json)
    from calibwb.ui.server import serve_dashboard

    if as_json:
        typer.echo(json.dumps({"url": f"http://127.0.0.1:{port}"}))
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        serve_dashboard(study, port)
