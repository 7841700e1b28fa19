"""Create a study from a model and data."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from calibwb.collectors.config import CollectConfig, Resize
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sampling import Sampler
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.registry import open_source
from calibwb.collectors.speech.source import add_default_waveform_shape
from calibwb.collectors.streams.sampler import StreamSampler
from calibwb.collectors.streams.state_pairs import check_undeclared_state
from calibwb.common import progress
from calibwb.common.atomic_io import create_sibling_temp_directory
from calibwb.common.errors import InputError
from calibwb.common.findings import sort_by_severity
from calibwb.common.keywords import reject_unknown_keywords
from calibwb.common.plugins import load_user_function
from calibwb.common.record import read_toml
from calibwb.graph.input_shapes import describe_fixed_shapes
from calibwb.metrics.tasks import TaskSpec
from calibwb.profiles.loader import load_profile
from calibwb.samples.sample_store import escape_surrogates
from calibwb.study.paths import StudyPaths
from calibwb.study.replacement import replace_study
from calibwb.study.schema import StudyManifest
from calibwb.workflows.study_creation import DrawnSamples, Origins, write_study


@reject_unknown_keywords
def collect(
    model: Any,
    data: Any,
    out: str | Path,
    *,
    eval_data: Any = None,
    config: str | Path | None = None,
    transform: str | Callable[[Any], Any] | None = None,
    overwrite: bool = False,
    example_inputs: Any = None,
    target: str | Path | None = None,
    chip: str | None = None,
    layout: str | None = None,
    host_split: Literal["auto", "off"] | None = None,
    shape: Mapping[str, Sequence[int] | str] | None = None,
    set: Mapping[str, bool | int | float | str] | None = None,
    state: Mapping[str, str] | None = None,
    task: str | None = None,
    decoder: str | None = None,
    score_threshold: float | None = None,
    nms_iou: float | None = None,
    samples: int | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    sampling: Literal["random", "stratified", "coverage"] | None = None,
    labels: str | Path | None = None,
    classes: Sequence[str] | str | None = None,
    split: str | None = None,
    from_target: str | Path | None = None,
    rows: Literal["auto", "series", "table"] | None = None,
    series_in: Literal["auto", "columns", "rows"] | None = None,
    sheet: str | None = None,
    columns: Sequence[str] | str | None = None,
    time_column: str | None = None,
    id_column: str | None = None,
    stride: int | None = None,
    horizon: int | None = None,
    time_axis: int | None = None,
    horizon_axis: int | None = None,
    normalize: Literal["auto", "window", "none"] | None = None,
    preset: str | None = None,
    resize: Resize | None = None,
    mean: Sequence[float] | float | str | None = None,
    std: Sequence[float] | float | str | None = None,
    color: Literal["rgb", "bgr"] | None = None,
    preprocessor: str | Path | None = None,
    tokenizer: str | Path | None = None,
    sample_rate: int | None = None,
) -> StudyManifest:
    """Create a study: calibration files in the compiler's layout, holdout samples and a data audit.

    A setting that is None takes its value from `config`, or else its default. A list may be comma-separated text.

    Args:
        model: An ONNX file, or any `spec` of `import_model`.
        data: A file, a directory, an hf:// data set, a pandas DataFrame or an iterable of samples.
        out: The study directory to create.
        eval_data: A second source, of the holdout samples. It is read with the columns and classes of `data`.
        config: A TOML file whose keys are `transform` and the parameters from `target` on.
        transform: A function from one item to the model's inputs, or "file.py:function".
        overwrite: Whether to replace an existing study at `out`.
        example_inputs: The example inputs of a PyTorch `model`.
        target: A target's name, or the TOML file of a profile. Default: aries.
        chip: One of the target's chips, such as rk3576. By default, the profile's own.
        layout: The compiler's sample layout: auto (default), none, nhwc, nchw or a shape such as 1,8,64.
        host_split: auto (default) moves the model's input scaler and output head to the host; off keeps one graph.
        shape: The static shape of each input that has dynamic dimensions, by name.
        set: The value of each input that is to be a constant, by name.
        state: The recurrent state: for each output that feeds the next call, the input that it feeds.
        task: The task by which outputs are scored, or "none". By default, inferred from the outputs and labels.
        decoder: How a detector's outputs become boxes: a name such as yolox, or "file.py:function".
        score_threshold: The lowest score of a detection. Default: 0.01.
        nms_iou: The IoU threshold of non-maximum suppression. Default: 0.65, if the decoder needs NMS.
        samples: The number of calibration samples. Default: 256, or with `state`, 1024 frames.
        holdout: The number of holdout samples. Default: 256, or with `state`, 8192 frames.
        seed: The seed of the draw. Default: 0.
        sampling: How calibration samples are drawn. Default: random.
        labels: The ground truth: a column or key, a table, a .npy file, masks, or YOLO, COCO or VOC boxes.
        classes: The class names in the order of the model's output. By default, alphabetical.
        split: The split of a Hugging Face data set. Default: train.
        from_target: The target in whose layout `data` is saved, if it is a compiler's calibration set.
        rows: Whether a table holds series or one sample per row. By default, inferred.
        series_in: Whether each series is a column or a row. By default, inferred.
        sheet: The sheet of an xlsx workbook, by name or by number from 1.
        columns: The columns of the features, channels or text, in the model's order.
        time_column: The column that orders the rows of a series.
        id_column: The column that identifies each series of a long table.
        stride: The number of time steps between candidate windows (default: 1), or with `state`, between the frames of
            a stream (default: the frame length).
        horizon: The number of forecast steps, which identifies their output axis.
        time_axis: The input axis of the time steps.
        horizon_axis: The output axis of the forecast steps.
        normalize: Whether each window is standardized. By default, the choice with the lower FP32 error.
        preset: The name of an image preprocessing preset, such as imagenet.
        resize: How an image is resized to the input.
        mean: The mean to subtract from each image channel.
        std: The standard deviation by which to divide each image channel.
        color: The channel order of the model's image input.
        preprocessor: The hub name or directory of an image processor or audio feature extractor.
        tokenizer: The hub name or directory of a tokenizer.
        sample_rate: The model's audio sample rate, in Hz.

    Returns:
        The study's manifest, with the findings of the audit.

    Raises:
        InputError: A parameter is unknown or invalid, the model or the data is unreadable or ambiguous, or `out` is
            in use. Nothing is written then.
    """
    settings = _resolve_settings(locals(), config)
    profile = load_profile(settings.target, settings.chip).require_onnx_support()
    transform_function = transform if callable(transform) else None
    if transform_function is None and settings.transform:
        transform_function = load_user_function(settings.transform)
    input_paths = _list_input_paths(model, data, eval_data, config, settings)
    with (
        replace_study(Path(out), overwrite, input_paths) as replacement,
        create_sibling_temp_directory(replacement.directory / "scratch") as temp_directory,
    ):
        paths = StudyPaths(replacement.directory)
        settings = add_default_waveform_shape(model, data if eval_data is None else eval_data, settings)
        model_path, settings = _import_if_needed(model, example_inputs, settings, temp_directory)
        progress.report_progress("Reading the model")
        source_model = SourceModel.load(model_path, settings, profile)
        progress.report_progress("Reading the data")
        sample_preprocessor = SamplePreprocessor(source_model, settings, transform_function)
        drawn_samples = _draw_samples(data, eval_data, sample_preprocessor, paths, temp_directory)
        eval_origin = None if eval_data is None else _describe_origin(eval_data)
        origins = Origins(_describe_origin(model), _describe_origin(data), eval_origin)
        manifest = write_study(paths, drawn_samples, settings, profile, origins)
    return manifest.replace(findings=sort_by_severity([*manifest.findings, *replacement.findings]))


def _resolve_settings(arguments: Mapping[str, Any], config: str | Path | None) -> CollectConfig:
    """Return the settings in the TOML file `config`, overridden by the `arguments` that are not None."""
    values = CollectConfig.parse(read_toml(config), str(config)).model_dump(exclude_unset=True) if config else {}
    for name in CollectConfig.model_fields:
        value = arguments[name]
        if value is not None and not (name == "transform" and callable(value)):
            values[name] = str(value) if isinstance(value, Path) else value
    return CollectConfig.parse(values, "The settings")


def _list_input_paths(model: Any, data: Any, eval_data: Any, config: Any, settings: CollectConfig) -> list[Path]:
    """Return every path that `collect` may read, also those inside `file.py:function` and `hf:` specifications."""
    options = (settings.labels, settings.transform, settings.target, settings.tokenizer, settings.preprocessor)
    specs = (model, data, eval_data, config, settings.from_target, settings.decoder, *options)
    names = (str(spec).removeprefix("hf://").removeprefix("hf:") for spec in specs if isinstance(spec, str | Path))
    files = (name.rpartition(":")[0] if ".py:" in name else name for name in names)
    return [Path(file) for file in files if os.path.lexists(file)]


def _draw_samples(
    data: Any, eval_data: Any, preprocessor: SamplePreprocessor, paths: StudyPaths, temp_directory: Path
) -> DrawnSamples:
    settings = preprocessor.settings
    source_model = preprocessor.model
    sampler: Sampler | StreamSampler
    if settings.state:
        sampler = StreamSampler(data, eval_data, preprocessor, temp_directory)
        source_task: TaskSpec | None = sampler.task
        source_findings = []
        resolved_settings = {}
    else:
        source = open_source(data, eval_data, preprocessor, temp_directory)
        source_model = source.model or source_model
        sampler = Sampler(source, settings, source_model.batch_size)
        source_task = source.task
        source_findings = source.findings
        resolved_settings = (source.holdout or source.dataset).resolved_settings | source.dataset.resolved_settings
    calibration, holdout = sampler.write_samples(paths.calibration, paths.holdout)
    findings = [
        *describe_fixed_shapes(source_model.original_graph, source_model.shapes),
        *check_undeclared_state(source_model.original_graph, settings.state),
        *source_findings,
        *sampler.list_findings(),
    ]
    findings = [
        item.replace(where=escape_surrogates(item.where), message=escape_surrogates(item.message)) for item in findings
    ]
    preprocessing = {key: escape_surrogates(value) for key, value in sampler.get_preprocessing().items()}
    _check_normalization_applied(settings, preprocessing)
    return DrawnSamples(source_model, calibration, holdout, source_task, preprocessing, findings, resolved_settings)


def _check_normalization_applied(settings: CollectConfig, preprocessing: dict[str, str]) -> None:
    changes_values = settings.mean or settings.std or (settings.preset or "raw").lower() not in ("raw", "native")
    if changes_values and "mean" not in preprocessing:
        raise InputError(
            "`preset`, `mean` and `std` apply only to image files and PIL images, and no sample is one. "
            "Omit them if the data is already normalised, or normalise it in a `transform`."
        )


def _import_if_needed(
    model: Any, example_inputs: Any, settings: CollectConfig, temp_directory: Path
) -> tuple[Path, CollectConfig]:
    """Return the ONNX file of `model`, and `settings` with a hub model's own tokenizer or preprocessor as default."""
    if isinstance(model, str | Path):
        is_torch_spec = str(model).startswith("hf:") or ".py:" in str(model) or Path(model).suffix.lower() == ".pt2"
        if not is_torch_spec:
            return Path(model), settings
    from calibwb.workflows.import_model import import_model

    imported = import_model(
        model, temp_directory / "model.onnx", example_inputs, target=settings.target, shape=settings.shape
    )
    hub_settings = {
        key: value
        for key, value in imported.preprocessing.items()
        if not (settings.preset or settings.mean or settings.std or getattr(settings, key))
    }
    return Path(imported.path), settings.replace(**hub_settings)


def _describe_origin(item: Any) -> str:
    return (
        escape_surrogates(str(item)) if isinstance(item, str | Path) else f"a {type(item).__name__} given from Python"
    )
