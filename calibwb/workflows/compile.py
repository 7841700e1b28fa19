"""calibwb compile: build the current run with the vendor's tools, and score their simulator."""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from calibwb.approval.compilation import BELOW_PREDICTION, CompileResult, check_prediction, find_layer_divergence
from calibwb.approval.compilation_store import hash_compiler_files, hash_holdout, store_compilation
from calibwb.approval.output_scoring import MeasuredOutputs, OutputScorer
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.artifact_hashes import hash_compiled_model
from calibwb.backends.delivered_run import NOT_DELIVERABLE, DeliveredRun
from calibwb.backends.registry import get_backend
from calibwb.common.atomic_io import remove_stale_temp_directories, write_file_atomically
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding, sort_by_severity
from calibwb.common.hashing import hash_path
from calibwb.graph.io import write_model
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.tasks import UserMetric
from calibwb.profiles.loader import load_compiler_profile
from calibwb.study.storage import StoredRun, Study
from calibwb.toolchains.build_job import LAYER_SAMPLE_COUNT, BuildJob
from calibwb.toolchains.driver import load_driver
from calibwb.toolchains.environment import select_environment
from calibwb.toolchains.process import Deadline
from calibwb.workflows.execution import load_metric_function


def compile(
    study: str | Path,
    *,
    python: str | Path | None = None,
    timeout: float | str = 3600,
    metric: str | UserMetric | None = None,
) -> CompileResult:
    """Run compile.py on a copy of compiler/, and run the held-out samples through the vendor's simulator.

    The artifact, the log and the scores are kept in STUDY/toolchain/N/ for `signoff`.

    Args:
        study: The study's directory.
        python: The interpreter of an environment that has the vendor's tools. The default is the installed toolchain.
        timeout: The limit for the vendor's tools together, in seconds or as a duration such as '10m'.
        metric: A custom metric, as in `analyze`.

    Returns:
        The predicted metrics beside the simulator's, and the artifact's path and hash.

    Raises:
        InputError: If compiler/ is not the current run's, or the toolchain is missing, fails or times out.
            The study then keeps its earlier compilations, and toolchain/failed.log holds the tool's output.
    """
    deadline = Deadline.parse(timeout)
    metric_function = load_metric_function(metric)
    opened_study = Study(study)
    paths = opened_study.paths
    with opened_study.lock_for_writing(), TemporaryDirectory(prefix="calibwb-") as scratch_directory:
        run = opened_study.load_run()
        backend_name = get_backend(run.record.profile).name
        driver = load_driver(backend_name)
        environment = select_environment(driver, python)
        delivery_findings = _check_compiler_directory(run)
        remove_stale_temp_directories(paths.toolchain)
        # The log has the name of a failure from the start, so that it is in place however the command ends.
        with write_file_atomically(paths.failed_compile_log) as staged_log:
            staged_log.touch()
        job = BuildJob(backend_name, driver, environment, Path(scratch_directory), paths.failed_compile_log, deadline)
        scorer = OutputScorer(run)
        artifacts, has_outputs = _run_toolchain(job, scorer)
        record = _create_record(job, scorer, delivery_findings)
        scores = None
        if has_outputs:
            record, scores = _score_simulator(job, scorer, record, metric_function)
        record = store_compilation(opened_study, record, artifacts, scores, job.log_path, job.root)
        job.log_path.unlink()
    return record.replace(artifact=str(paths.root / record.artifact), log=str(paths.root / record.log))


def _check_compiler_directory(run: StoredRun) -> list[Finding]:
    """Raise InputError unless compiler/ is what `run` writes. Return warnings of settings that it cannot deliver."""
    findings = check_artifacts(run)
    for item in findings:
        if item.code == "compiler-changed" and Path(item.where).parts[0] == run.study.paths.compiler.name:
            raise InputError(f"Cannot compile {run.study.path / item.where}. {item.message} {item.fix}")
    return [item.replace(severity="warning") for item in findings if item.code == NOT_DELIVERABLE]


def _run_toolchain(job: BuildJob, scorer: OutputScorer) -> tuple[list[Path], bool]:
    """Return the artifact's files, and whether the simulator wrote outputs."""
    run = scorer.run
    driver = job.driver
    device_graph = scorer.partitioned_model.device
    shutil.copytree(run.study.paths.compiler, job.compiler_directory, ignore_dangling_symlinks=True)
    job.query_tool_version()
    patterns = driver.artifacts if driver.runner_builds else job.run_script()
    has_simulator = bool(driver.runner)
    if not has_simulator:
        job.skip_step(f"No simulator is available for {driver.tool}, so no outputs were measured.")
    elif driver.needs_qdq_model and job.tool_version == "" and not job.not_run:
        job.skip_step(f"{job.environment.python} lacks {driver.distribution}, so {driver.simulator} did not run.")
        has_simulator = False
    elif driver.needs_qdq_model:
        backend = get_backend(run.record.profile)
        qdq_model = backend.build_qdq_model(backend.rewrite_graph(device_graph), DeliveredRun(run).plan)
        write_model(qdq_model, job.qdq_model_path)
        job.skip_step(f"The output of compile.py was not simulated: {driver.simulator} ran the run's Q/DQ model.")
    is_streaming = bool(run.study.manifest.settings.state)
    if has_simulator and is_streaming:
        job.skip_step(
            f"calibwb cannot feed a recurrent state back in {driver.simulator}, so no outputs were measured. "
            "Run the device in closed loop with `export(STUDY, format='device-inputs')`."
        )
    if has_simulator:
        # The runner of some toolchains also builds the artifact, for which one frame is enough.
        sample_count = 1 if is_streaming else len(run.study.holdout)
        chip = run.record.profile.chip or load_compiler_profile(run.record.profile).chip
        inputs = map(scorer.partitioned_model.compute_device_inputs, islice(run.study.holdout, sample_count))
        job.run_simulator(device_graph, chip, inputs, sample_count)
    return job.find_artifacts(patterns), has_simulator and not is_streaming


def _create_record(job: BuildJob, scorer: OutputScorer, findings: list[Finding]) -> CompileResult:
    """Return the record of a build without measured outputs."""
    run = scorer.run
    return CompileResult(
        run=run.record.name,
        plan_sha256=hash_path(run.directory / "plan.json"),
        samples=len(run.study.holdout),
        explanation=" ".join(job.not_run),
        simulation=scorer.summarize_scores(run.scores),
        findings=[
            *findings,
            *(create_finding("warning", "toolchain-not-run", "toolchain", text) for text in job.not_run),
        ],
        tool=job.driver.tool,
        tool_version=job.tool_version or "unknown",
        not_run=job.not_run,
        model_sha256=hash_compiled_model(run),
        compiler_sha256=hash_compiler_files(run.study),
        holdout_sha256=hash_holdout(run.study),
    )


def _score_simulator(
    job: BuildJob, scorer: OutputScorer, record: CompileResult, metric: UserMetric | None
) -> tuple[CompileResult, Accumulator]:
    """Return `record` with the simulator's results, and their per-sample scores."""
    simulator = job.driver.simulator
    device_graph = scorer.partitioned_model.device
    measured = MeasuredOutputs("device", device_graph.outputs, partial(job.load_outputs, device_graph))
    scores = scorer.score_outputs(measured, metric)
    measured_metrics = scorer.summarize_scores(scores)
    check = check_prediction(record.simulation, measured_metrics, simulator)
    record = record.replace(gap="quantization" if check.agrees else "unknown", explanation=check.explanation)
    if any(item.code == BELOW_PREDICTION for item in check.findings):
        diagnosis = scorer.diagnose_gap(measured)
        record = record.replace(gap=diagnosis.gap, explanation=f"{check.explanation} Diagnosis: {diagnosis.cause}")
    layers = scorer.compare_layer_energies(job.load_layer_energies(), LAYER_SAMPLE_COUNT)
    findings = [*check.findings, *find_layer_divergence(layers, simulator), *record.findings]
    if job.driver.dumps_layers and not layers:
        message = f"{simulator} dumped no layer that calibwb could match. The log has the details."
        findings.append(create_finding("note", "toolchain-no-layers", "toolchain", message))
    record = record.replace(
        agrees=check.agrees,
        device=measured_metrics,
        layers=layers,
        findings=sort_by_severity(findings),
        simulator=simulator,
        simulated_artifact=not job.driver.needs_qdq_model,
    )
    return record, scores
