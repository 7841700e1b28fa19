"""Keep STUDY/compiler/ and STUDY/host/ synchronized with the current run, without losing a file of the user's."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from calibwb.backends.artifact_hashes import (
    find_changed_entries,
    hash_compiled_model,
    hash_entries,
    hash_entry,
    list_files,
)
from calibwb.backends.compiler_files import (
    MODEL_FILE,
    arrange_samples,
    write_build_files,
    write_device_model,
    write_sample_set,
)
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.host_files import list_absent_stage_files, write_host_files
from calibwb.backends.partitioned_model import PartitionedModel
from calibwb.backends.script_templates import render_script
from calibwb.common import progress
from calibwb.common.atomic_io import create_sibling_temp_directory
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.graph.ir import Graph
from calibwb.samples.stretches import list_stretches
from calibwb.study.schema import ActiveRun
from calibwb.study.storage import Study, write_record

logger = logging.getLogger(__name__)


def build_partitioned_model(study: Study, graph: Graph | None = None) -> PartitionedModel:
    return PartitionedModel.from_graph(
        graph or study.graph, study.manifest.profile, study.frozen, study.manifest.mask_value
    )


def write_initial_artifacts(study: Study, partitioned_model: PartitionedModel) -> None:
    """Write both directories of a new study, before it has any run."""
    _write_directories(_Publisher(study), partitioned_model, None, ActiveRun())


def activate_run(delivered: DeliveredRun) -> list[Finding]:
    """Write compiler/ and host/ from a run, and repair whatever is missing or changed there.

    Returns:
        A note that names the backups, if a file that calibwb did not write had to be replaced.
    """
    progress.report_progress("Writing the compiler's files")
    study = delivered.run.study
    try:
        previous = study.current
    except InputError:
        logger.info("current.json is missing or damaged; writing every file again")
        previous = ActiveRun()
    # An approval may cover files of release 0.1.0, which this release cannot generate again.
    publisher = _Publisher(study, backs_up_recorded=not previous.has_all_hashes and study.paths.approvals.exists())
    _write_directories(publisher, build_partitioned_model(study, delivered.run.float_model), delivered, previous)
    if not publisher.backups:
        return []
    message = (
        f"Files that were edited, or that an earlier release wrote, were moved to {publisher.backup_directory}: "
        f"{format_name_list(publisher.backups)}."
    )
    return [create_finding("note", "backed-up", "", message, "Keep your own edits in a copy outside the study.")]


class _Publisher:
    """Moves generated files into a study. A conflicting file that calibwb did not write is copied to STUDY/backups/."""

    def __init__(self, study: Study, backs_up_recorded: bool = False) -> None:
        self.study = study
        self.backs_up_recorded = backs_up_recorded
        self.backup_directory = study.paths.backups / datetime.now(UTC).strftime("%Y%m%d-%H%M%S.%f")
        self.backups: list[str] = []

    def publish(self, directory: Path, recorded: Mapping[str, str], write: Callable[[Path], None]) -> dict[str, str]:
        """Replace the entries in `recorded` by those that `write` generates, and return the hashes of these."""
        with create_sibling_temp_directory(directory / "staged") as staging:
            write(staging)
            hashes = hash_entries(staging)
            for name in sorted(hashes.keys() | recorded.keys()):
                entry = directory / name
                actual = hash_entry(entry)
                if actual == hashes.get(name):
                    continue
                if self.backs_up_recorded or actual != recorded.get(name):
                    self._back_up(entry, staging / name)
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                elif name not in hashes or (staging / name).is_dir():
                    entry.unlink(missing_ok=True)
                if name in hashes:
                    os.replace(staging / name, entry)
        return hashes

    def _back_up(self, entry: Path, replacement: Path) -> None:
        for file in list_files(entry):
            if hash_entry(file) != hash_entry(replacement / file.relative_to(entry)):
                relative_path = file.relative_to(self.study.path)
                (self.backup_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, self.backup_directory / relative_path)
                logger.info("Backed up %s to %s", relative_path, self.backup_directory)
                self.backups.append(relative_path.as_posix())


def _write_directories(
    publisher: _Publisher, partitioned_model: PartitionedModel, delivered: DeliveredRun | None, previous: ActiveRun
) -> None:
    """Write the entries that `previous` does not match. current.json is last, so that a kill leaves a hash mismatch."""
    study = publisher.study
    compiler = study.paths.compiler
    own_model = delivered is not None and delivered.run.record.own_model
    same_model = not own_model and not previous.own_model and previous.has_all_hashes

    def update_entries(
        directory: Path, recorded: dict[str, str], write: Callable[[Path], None], reusable: bool
    ) -> dict[str, str]:
        if reusable and recorded and not find_changed_entries(directory, recorded):
            # Omit absent entries as `publish` does: an approval hashes current.json, which must not depend on history.
            return {name: sha256 for name, sha256 in recorded.items() if sha256}
        return publisher.publish(directory, recorded, write)

    old_model_files = {name: sha256 for name, sha256 in previous.files.items() if name.startswith(MODEL_FILE)}
    old_build_files = {name: sha256 for name, sha256 in previous.files.items() if name not in old_model_files}
    sample_files = update_entries(
        compiler, previous.sample_files, partial(write_sample_set, study, partitioned_model), True
    )
    model_files = update_entries(
        compiler, old_model_files, partial(write_device_model, study, partitioned_model), same_model
    )
    build_files = publisher.publish(
        compiler, old_build_files, partial(write_build_files, study, partitioned_model, delivered)
    )
    write_host = partial(write_host_files, study, partitioned_model)
    # A hash of "" expects no file, so that an unexpected stage file is backed up and removed.
    old_host_files = previous.host_files | dict.fromkeys(list_absent_stage_files(study), "")
    current = ActiveRun(
        run=delivered.run.record.name if delivered else "",
        own_model=own_model,
        files=model_files | build_files,
        sample_files=sample_files,
        host_files=update_entries(study.paths.host, old_host_files, write_host, same_model),
        run_sha256=hash_compiled_model(delivered.run) if delivered else "",
    )
    write_record(study.paths.current, current)


def write_device_inputs(study: Study, directory: Path) -> None:
    """Write the held-out samples in the runtime's layout, named by index and id, with a script to run them.

    A recurrent state is written only at the start of a stretch, so that no device can run on FP32's states.
    """
    partitioned_model = build_partitioned_model(study)
    holdout = study.holdout
    names = partitioned_model.device.inputs
    state = {output: name for output, name in study.manifest.settings.state.items() if name in names}
    stretch_starts = {stretch.start for stretch in list_stretches(holdout)}
    (directory / "inputs").mkdir()
    for index, row in enumerate(arrange_samples(partitioned_model, study.layouts, holdout)):
        omitted = () if index in stretch_starts else state.values()
        arrays = {name: array for name, array in zip(names, row, strict=True) if name not in omitted}
        np.savez(directory / "inputs" / f"{index:06}_{holdout.entries[index].id}.npz", allow_pickle=False, **arrays)
    orders = {layout.name: layout.order for layout in study.layouts}
    for index, name in enumerate(state.values()):
        (directory / "inputs" / "layout").mkdir(exist_ok=True)
        np.save(directory / "inputs" / "layout" / f"{index}.npy", orders[name])
    text = render_script("run_device", inputs=names, outputs=partitioned_model.device.outputs, state=state)
    (directory / "run_device.py").write_text(text, encoding="utf-8")
