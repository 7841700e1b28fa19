"""The commands that lead up to a study. Their parameters have the names of the public functions' keywords."""

from typing import Annotated

import typer

from calibwb.cli.dispatch import run_command
from calibwb.cli.options import Chip, Constants, Json, ModelPath, Overwrite, Shapes, Target, Verbose, create_option


def run_demo(
    out: Annotated[str, typer.Option(help="The study directory to create.")] = "demo-study",
    overwrite: Annotated[bool, create_option("Replace an existing study.", "--overwrite")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the whole workflow on a built-in forecaster, with no download."""
    run_command("demo", locals())


def run_import(
    spec: Annotated[str, typer.Argument(help="file.py:factory, a .pt2 file or hf:NAME.")],
    out: Annotated[str, create_option("The ONNX file to write.")],
    target: Target = "aries",
    shape: Shapes = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a PyTorch model to fixed-shape ONNX, checked against PyTorch."""
    run_command("import_model", locals())


def run_check(
    model: ModelPath,
    target: Target = "aries",
    chip: Chip = None,
    fix: Annotated[
        str | None, create_option("Write a rewritten model here, if its FP32 outputs are equal.", metavar="OUT")
    ] = None,
    shape: Shapes = None,
    set: Constants = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check whether a model compiles for a target, and list each op's cost."""
    run_command("check", locals())


def run_collect(
    model: Annotated[str, typer.Argument(help="An ONNX file, or anything that import takes.")],
    data: Annotated[str, create_option("A file, a directory or an hf:// data set.", metavar="SRC")],
    out: Annotated[str, create_option("The study directory to create.", metavar="STUDY")],
    target: Annotated[str | None, create_option("A target's name or a profile's TOML file. Default: aries.")] = None,
    chip: Chip = None,
    layout: Annotated[str | None, create_option("auto (default), none, nhwc, nchw or a shape such as 1,8,64.")] = None,
    samples: Annotated[int | None, create_option("Calibration samples. Default: 256; 1024 with --state.")] = None,
    holdout: Annotated[
        int | None, create_option("Held-out samples. Default: 256, or 8192 frames with --state.")
    ] = None,
    eval_data: Annotated[str | None, create_option("Take the held-out samples from here.", metavar="SRC")] = None,
    seed: Annotated[int | None, create_option("The seed for sampling. Default: 0.")] = None,
    sampling: Annotated[str | None, create_option("random, stratified or coverage.")] = None,
    config: Annotated[str | None, create_option("A TOML file of these settings; options take priority.")] = None,
    overwrite: Annotated[bool, create_option("Replace an existing study.", "--overwrite")] = False,
    host_split: Annotated[
        str | None, create_option("auto (default) runs a scaler or box decoding on the host; off keeps one graph.")
    ] = None,
    shape: Shapes = None,
    set: Constants = None,
    state: Annotated[
        list[str] | None, create_option("An output that feeds an input of the next call.", metavar="OUTPUT=INPUT")
    ] = None,
    task: Annotated[
        str | None,
        create_option(
            "forecast, regression, classification, segmentation, detection, transcription, embedding or none."
        ),
    ] = None,
    decoder: Annotated[
        str | None,
        create_option("Detection: yolox, yolov5, yolov8, yolo11, end-to-end, ssd, detr, rt-detr or FILE.py:FUNCTION."),
    ] = None,
    score_threshold: Annotated[float | None, create_option("Detection: the lowest score. Default: 0.01.")] = None,
    nms_iou: Annotated[float | None, create_option("Detection: the IoU threshold of NMS. Default: 0.65.")] = None,
    labels: Annotated[str | None, create_option("Ground truth: a file, a directory, or a column's name.")] = None,
    classes: Annotated[
        str | None, create_option("Class names in the order of the model's output, joined by commas.")
    ] = None,
    transform: Annotated[
        str | None, create_option("Your own preprocessing of each item.", metavar="FILE.py:FUNCTION")
    ] = None,
    split: Annotated[str | None, create_option("Data sets: the split to read.")] = None,
    from_target: Annotated[str | None, create_option("Read a calibration set that was made for this target.")] = None,
    rows: Annotated[
        str | None, create_option("Tables: series, or table for one sample per row. Default: auto.")
    ] = None,
    series_in: Annotated[
        str | None, create_option("Series: columns, or rows for one series per row. Default: auto.")
    ] = None,
    sheet: Annotated[str | None, create_option("Tables: the xlsx sheet, by name or by number from 1.")] = None,
    columns: Annotated[str | None, create_option("Tables: the columns to use, joined by commas.")] = None,
    time_column: Annotated[str | None, create_option("Series: the column that orders the rows.")] = None,
    id_column: Annotated[
        str | None, create_option("Series: the column that names each series of a long table.")
    ] = None,
    stride: Annotated[
        int | None,
        create_option("Steps between a series' windows (default: 1) or a stream's frames (default: a frame)."),
    ] = None,
    horizon: Annotated[
        int | None, create_option("Series: the forecast's length, if the output leaves it unclear.")
    ] = None,
    time_axis: Annotated[int | None, create_option("Series: the input axis of the time steps, from 0.")] = None,
    horizon_axis: Annotated[int | None, create_option("Series: the output axis of the forecast steps, from 0.")] = None,
    normalize: Annotated[str | None, create_option("Series: auto (default), window or none.")] = None,
    preset: Annotated[
        str | None, create_option("Images: imagenet, unit, symmetric, raw, native, caffe, yolo or yolox.")
    ] = None,
    resize: Annotated[str | None, create_option("Images: stretch, crop, letterbox or letterbox-corner.")] = None,
    mean: Annotated[str | None, create_option("Images: the means to subtract, such as 127,127,127.")] = None,
    std: Annotated[str | None, create_option("Images: the standard deviations to divide by.")] = None,
    color: Annotated[str | None, create_option("Images: rgb or bgr.")] = None,
    preprocessor: Annotated[
        str | None, create_option("Images and audio: a hub model whose preprocessor to use.")
    ] = None,
    tokenizer: Annotated[str | None, create_option("Text: a hub tokenizer.")] = None,
    sample_rate: Annotated[int | None, create_option("Audio: the model's sample rate in Hz.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write calibration files in the compiler's layout, and audit the data."""
    run_command("collect", locals())


def run_audit(
    model: ModelPath,
    path: Annotated[str, typer.Argument(help="A directory, list or stacked array of samples.")],
    target: Target = "aries",
    chip: Chip = None,
    layout: Annotated[str | None, create_option("The compiler's layout, if it is not the derived one.")] = None,
    shape: Shapes = None,
    set: Constants = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a calibration set that calibwb did not create."""
    run_command("audit", locals())


def run_targets(
    name: Annotated[str | None, typer.Argument(help="Show one target's rules.")] = None,
    chip: Chip = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List the targets."""
    run_command("targets", locals())
