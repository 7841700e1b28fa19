"""Run the FP32 model along streams, and store its frames and states as samples."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.registry import resolve_data_path
from calibwb.collectors.streams.frames import Stream, Stretch, resolve_frame_layout
from calibwb.collectors.streams.readers import StreamReader
from calibwb.collectors.streams.splitting import draw_stretches, split_stretches
from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.graph.ir import Arrays
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import FIT_FRACTION, Sample, SampleStore, escape_surrogates
from calibwb.samples.stretches import TRAINING_DIRECTORY, VALIDATION_DIRECTORY, list_stretches

logger = logging.getLogger(__name__)

# The shares of the frames for fitting, validation and holdout.
_SHARES = (0.4, 0.2, 0.4)
# Frames of one stream are correlated, so ranges need more of them than of independent samples.
_DEFAULT_CALIBRATION_FRAMES = 1024
_DEFAULT_HOLDOUT_FRAMES = 8192
_MAX_VALIDATION_FRAMES = 2048
_MAX_FIT_FRAMES = 32768
_MAX_TRAINING_FRAMES = 2048
_HOLDOUT_STRETCH_COUNT = 6
_VALIDATION_STRETCH_COUNT = 3
_FIT_STRETCH_COUNT = 1
# Drift that takes longer than a stretch is not measured.
_MIN_STRETCH_FRAMES = 100
_MIN_FRAMES_FOR_SPLIT_BY_TIME = 1024
# A run of values with fewer distinct ones may recur by chance.
_MIN_DISTINCT_VALUES = 16
_FINGERPRINT_VALUES = 64
_UNSUPPORTED_SETTINGS = ("labels", "classes", "preprocessor", "tokenizer", "from_target", "horizon", "decoder")


class StreamSampler:
    """Draws disjoint stretches for fitting, validation and holdout. Each starts from a state of zeros."""

    def __init__(self, data: Any, eval_data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> None:
        self._model = preprocessor.model
        self._settings = preprocessor.settings
        self._adapter = preprocessor.adapter
        _validate_settings(self._model, self._settings)
        self._reader = StreamReader(preprocessor, temp_directory)
        self._rng = np.random.default_rng(self._settings.seed)
        self._frame_numbers = count()
        self._stretch_numbers = count(1)
        self._skipped_origins: dict[str, int] = {}
        self._findings: list[Finding] = []
        self._stretch_summary = "none"
        streams = self._reader.open_streams(resolve_data_path(data))
        eval_streams = [] if eval_data is None else self._reader.open_streams(resolve_data_path(eval_data))
        self._layout = resolve_frame_layout(self._model, streams[0], self._settings)
        for stream in (*streams, *eval_streams):
            if stream.channel_count != streams[0].channel_count:
                raise InputError(
                    f"{stream.name} has {stream.channel_count} value(s) a time step, and {streams[0].name} has "
                    f"{streams[0].channel_count}. Give streams of the same channels."
                )
        self._fit, self._validation, self._holdout = self._draw_parts(streams, eval_streams)

    @property
    def task(self) -> TaskSpec:
        """The fields of the task that the streams define."""
        return TaskSpec(span=self._layout.length, time_axis=self._layout.time_axis)

    def write_samples(self, calibration_directory: Path, holdout_directory: Path) -> tuple[SampleStore, SampleStore]:
        """Write a random subset of the calibration frames, and every validation and held-out frame in order."""
        holdout = SampleStore.write(holdout_directory, self._run_stretches(self._holdout, "Running held-out streams"))
        calibration = SampleStore.write(calibration_directory, self._draw_calibration(calibration_directory, holdout))
        if not len(calibration) or (self._holdout and not len(holdout)):
            raise InputError("Every calibration frame or every held-out frame holds NaN or infinity. Check the data.")
        if lengths := [len(stretch) for stretch in list_stretches(holdout)]:
            self._stretch_summary = f"{len(lengths)} stretches of up to {max(lengths):,} frames, scored in closed loop"
            self._findings += _check_stretch_length(max(lengths))
        return calibration, holdout

    def get_preprocessing(self) -> dict[str, str]:
        return self._reader.preprocessing | {
            "frames": f"{self._layout.length} step(s), every {self._layout.stride}",
            "state": ", ".join(f"{output} feeds {name}" for output, name in self._settings.state.items()),
            "holdout": self._stretch_summary,
        }

    def list_findings(self) -> list[Finding]:
        findings = [*self._reader.findings, *self._findings]
        if self._skipped_origins:
            message = (
                f"{sum(self._skipped_origins.values())} frame(s) of {format_name_list(list(self._skipped_origins))} "
                "hold NaN or infinity and were skipped. The state continues from the frame before."
            )
            findings.append(create_finding("warning", "samples-skipped", "", message, "Fill the gaps."))
        return findings

    def _draw_parts(self, streams: list[Stream], eval_streams: list[Stream]) -> tuple[list[Stretch], ...]:
        holdout_frames = _DEFAULT_HOLDOUT_FRAMES if self._settings.holdout is None else self._settings.holdout
        gap = self._layout.overlap_count
        if eval_streams or not holdout_frames:
            fit, validation = self._split_streams(streams, _SHARES[:2])
            holdout = self._list_whole_streams(eval_streams) if eval_streams else []
        else:
            fit, validation, holdout = self._split_streams(streams, _SHARES)
        fit = draw_stretches(fit, max(_MAX_FIT_FRAMES, self._settings.samples or 0), _FIT_STRETCH_COUNT, gap, self._rng)
        validation = draw_stretches(validation, _MAX_VALIDATION_FRAMES, _VALIDATION_STRETCH_COUNT, gap, self._rng)
        holdout = draw_stretches(holdout, holdout_frames, _HOLDOUT_STRETCH_COUNT, gap, self._rng)
        if not fit or not validation or (holdout_frames and not holdout):
            raise InputError(
                f"The streams have only {sum(map(self._layout.count_frames, streams))} frame(s), too few for separate "
                "calibration, validation and held-out stretches. Give longer streams."
            )
        return fit, validation, self._remove_copies(holdout, [*fit, *validation])

    def _list_whole_streams(self, streams: Sequence[Stream]) -> list[Stretch]:
        stretches = [Stretch(stream, range(self._layout.count_frames(stream))) for stream in streams]
        if not any(stretch.frames for stretch in stretches):
            raise InputError(
                f"{streams[0].name} has {streams[0].step_count} step(s), and one frame takes {self._layout.length}. "
                "Give whole recordings or series, with the time steps on the first axis of an array."
            )
        return [stretch for stretch in stretches if stretch.frames]

    def _split_streams(self, streams: Sequence[Stream], shares: Sequence[float]) -> list[list[Stretch]]:
        """Split each long series by time, since series often share events. Otherwise keep streams whole if possible."""
        stretches = self._list_whole_streams(streams)
        gap = self._layout.overlap_count
        if self._reader.is_series and min(len(item.frames) for item in stretches) >= _MIN_FRAMES_FOR_SPLIT_BY_TIME:
            splits = [split_stretches([stretch], shares, gap) for stretch in stretches]
            return [[stretch for part in parts for stretch in part] for parts in zip(*splits, strict=True)]
        return split_stretches([stretches[index] for index in self._rng.permutation(len(stretches))], shares, gap)

    def _remove_copies(self, holdout: list[Stretch], calibration: list[Stretch]) -> list[Stretch]:
        """Return the stretches of `holdout` that do not repeat frames of another stream in `calibration`."""
        if len({stretch.stream for stretch in (*holdout, *calibration)}) == 1:
            return holdout
        sources = {key: stretch.stream for stretch in calibration for key in self._compute_fingerprints(stretch)}
        kept = []
        copied_names = []
        for stretch in holdout:
            keys = self._compute_fingerprints(stretch)
            if any(sources.get(key, stretch.stream) is not stretch.stream for key in keys):
                copied_names.append(stretch.stream.name)
            else:
                kept.append(stretch)
        if copied_names:
            names = format_name_list(list(dict.fromkeys(copied_names)))
            if not kept:
                raise InputError(f"The held-out streams repeat calibration data: {names}. Give other recordings.")
            message = f"{len(copied_names)} held-out stretch(es) repeat calibration data, and were left out: {names}."
            self._findings.append(create_finding("warning", "leakage", "", message, "Remove the repeated streams."))
        return kept

    def _compute_fingerprints(self, stretch: Stretch) -> Iterator[int]:
        """Yield a hash of the latest values at each frame, unless they are nearly constant."""
        values = np.empty(0, np.float32)
        for _, frame in self._read_frames(stretch):
            values = np.concatenate([values, frame.ravel()], dtype=np.float32)[-max(_FINGERPRINT_VALUES, frame.size) :]
            if len(np.unique(values)) >= _MIN_DISTINCT_VALUES:
                yield xxhash.xxh3_64_intdigest(values.tobytes())

    def _read_frames(self, stretch: Stretch) -> Iterator[tuple[int, np.ndarray]]:
        try:
            yield from self._layout.read_frames(stretch)
        except InvalidSampleError as error:
            raise InputError(f"Cannot read {error}. Repair or remove the file.") from error

    def _draw_calibration(self, directory: Path, holdout: SampleStore) -> Iterator[Sample]:
        """Yield frames of the fit stretches, and then those of the validation stretches that are its last quarter."""
        fit_frames, validation_frames = (
            sum(len(stretch.frames) for stretch in part) for part in (self._fit, self._validation)
        )
        sample_count = min(
            self._settings.samples or _DEFAULT_CALIBRATION_FRAMES,
            int(fit_frames / FIT_FRACTION),
            int(validation_frames / (1 - FIT_FRACTION)),
        )
        fit_count = math.ceil(FIT_FRACTION * sample_count)
        holdout_ids = {entry.id for entry in holdout.entries}

        def is_shared_silence(sample: Sample) -> bool:
            """Silence has the same state in every stream, which the leakage gate would count as a copy."""
            frame = sample.inputs[self._model.primary_input]
            return sample.id in holdout_ids and len(np.unique(frame)) < _MIN_DISTINCT_VALUES

        selected = set(self._rng.choice(fit_frames, fit_count, replace=False).tolist())
        samples = islice(self._run_stretches(self._fit, "Running calibration streams"), max(selected) + 1)
        yield from (item for index, item in enumerate(samples) if index in selected and not is_shared_silence(item))
        training_samples = islice(self._run_stretches(self._fit, "Running training streams"), _MAX_TRAINING_FRAMES)
        SampleStore.write(directory / TRAINING_DIRECTORY, training_samples)
        validation_samples = self._run_stretches(self._validation, "Running validation streams")
        validation = SampleStore.write(directory / VALIDATION_DIRECTORY, validation_samples)
        for index in np.sort(self._rng.permutation(len(validation))[: sample_count - fit_count]).tolist():
            entry = validation.entries[index]
            sample = Sample(validation.load([index]).get_sample(0), entry.origin, group=entry.group, time=entry.time)
            if not is_shared_silence(sample):
                yield sample

    def _run_stretches(self, stretches: Sequence[Stretch], title: str) -> Iterator[Sample]:
        """Yield every frame with the state that the FP32 model has before it. `group` identifies the stretch."""
        model = self._model
        for stretch_index, stretch in enumerate(stretches):
            progress.report_progress(title, stretch_index, len(stretches))
            name = escape_surrogates(stretch.stream.name)
            group = f"stretch {next(self._stretch_numbers)}: {name}"
            state = {
                item: np.zeros(model.shapes[item], model.original_graph.get_dtype(item))
                for item in model.state.values()
            }
            for step, frame in self._read_frames(stretch):
                if not np.isfinite(frame).all():
                    self._skipped_origins[name] = self._skipped_origins.get(name, 0) + 1
                    continue
                origin = f"{name} from step {step}"
                inputs = self._adapter.adapt_inputs({model.primary_input: frame, **state}, origin, [])
                inputs = {item: np.array(array, order="C") for item, array in inputs.items()}
                state = _get_next_state(model, model.run(inputs), origin)
                yield Sample(inputs, origin, group=group, time=next(self._frame_numbers))


def _get_next_state(model: SourceModel, outputs: Arrays, origin: str) -> Arrays:
    for output, name in model.state.items():
        if outputs[output].shape != model.shapes[name]:
            raise InputError(
                f"The output '{output}' {format_shape(outputs[output].shape)} cannot feed the input '{name}' "
                f"{format_shape(model.shapes[name])}. A compiler needs a state of one size; check `state` and `shape`."
            )
        if not np.isfinite(outputs[output]).all():
            raise InputError(
                f"The FP32 state '{output}' holds NaN or infinity after {origin}. Check `state` and the data's scale."
            )
    return {name: outputs[output] for output, name in model.state.items()}


def _validate_settings(model: SourceModel, settings: CollectConfig) -> None:
    references = [f"`{name}`" for name in _UNSUPPORTED_SETTINGS if getattr(settings, name)]
    if settings.sampling != "random":
        references.append("`sampling`")
    if settings.normalize == "window":
        references.append("`normalize`")
    if settings.task in ("detection", "transcription"):
        references.append(f"`task={settings.task!r}`")
    if references:
        raise InputError(
            f"{references[0]} cannot be used with `state`: the frames of a stream are read in order, unchanged, and "
            "scored against FP32. Omit it; a `transform` can turn each file into features."
        )
    for name in model.dims:
        if name != model.primary_input and name not in model.state.values():
            raise InputError(f"A stream gives nothing for the input '{name}'. {model.get_missing_input_advice(name)}")


def _check_stretch_length(frame_count: int) -> list[Finding]:
    if frame_count >= _MIN_STRETCH_FRAMES:
        return []
    message = f"The longest held-out stretch has {frame_count} frame(s), so slower drift is not measured."
    fix = "Give streams as long as those in deployment, and a larger `holdout`, which counts frames."
    return [create_finding("warning", "streams-short", "", message, fix)]
