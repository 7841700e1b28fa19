"""The commands of a team's routine: one file to a verdict, new data, and a choice of targets."""

from typing import Annotated

import typer

from calibwb.cli.dispatch import run_command
from calibwb.cli.options import Baseline, Json, Metric, StudyPath, Verbose, create_option
from calibwb.cli.study_commands import BatchSize, Cluster, Device, Memory

Policy = Annotated[str | None, create_option("A TOML file of gates. Default: those of the report.", metavar="FILE")]


def run_pipeline(
    config: Annotated[str, typer.Argument(metavar="FILE", help="A TOML file of the steps' options.")] = "calibwb.toml",
    baseline: Baseline = None,
    compile: Annotated[bool, create_option("Compile even without a [compile] table.", "--compile")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Collect, tune and sign off from one TOML file, skipping unchanged steps. Exits as signoff does."""
    run_command("run", locals())


def run_evaluate(
    study: StudyPath,
    data: Annotated[str, create_option("The new data: any source that collect reads.", metavar="SRC")],
    labels: Annotated[str | None, create_option("Its ground truth, as in collect.")] = None,
    samples: Annotated[int | None, create_option("The number of samples, windows or frames to evaluate.")] = None,
    policy: Policy = None,
    columns: Annotated[str | None, create_option("The columns in the model's order, if they were renamed.")] = None,
    classes: Annotated[str | None, create_option("The class names in the model's order, if they differ.")] = None,
    split: Annotated[str | None, create_option("The split of a Hugging Face data set.")] = None,
    transform: Annotated[
        str | None, create_option("The study's transform, if its file has moved.", metavar="FILE.py:NAME")
    ] = None,
    metric: Metric = None,
    device: Device = "cpu",
    memory: Memory = None,
    batch: BatchSize = None,
    cluster: Cluster = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check the current run, unchanged, on new data: accuracy, drift and saturation. Exits as signoff does."""
    run_command("evaluate", locals())


def run_sweep(
    study: StudyPath,
    targets: Annotated[str, create_option("Targets or profile files, such as aries,rknn:rk3576.", metavar="A,B")],
    effort: Annotated[str | None, create_option("The effort of each tune.", metavar="fast|default|max")] = None,
    time_limit: Annotated[str | None, create_option("End each target's search after this time.", metavar="10m")] = None,
    budget: Annotated[str | None, create_option("The 16-bit budget of tune, where a target has such a type.")] = None,
    policy: Policy = None,
    metric: Metric = None,
    device: Device = "cpu",
    memory: Memory = None,
    batch: BatchSize = None,
    cluster: Cluster = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check and tune the study's model for several targets on the same samples, and compare them in one table."""
    run_command("sweep", locals())
