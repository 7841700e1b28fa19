"""The commands that gather evidence and sign off. Their parameters have the names of the functions' keywords."""

from typing import Annotated, Any

import typer

import calibwb
from calibwb.cli.dispatch import run_command
from calibwb.cli.options import Baseline, Json, Metric, RunName, StudyPath, Verbose, create_option
from calibwb.common.errors import InputError


def run_compare(
    study: StudyPath,
    device_outputs: Annotated[
        str | None, create_option("A directory with one output per sample, or one stacked file.", metavar="PATH")
    ] = None,
    scale: Annotated[
        list[float] | None, create_option("Of integer outputs, one per output: x = scale * (q - zero point).")
    ] = None,
    zero_point: Annotated[list[int] | None, create_option("Of integer outputs. Default: 0.")] = None,
    dtype: Annotated[str, typer.Option(help="The dtype of raw files.")] = "float32",
    run: RunName = None,
    metric: Metric = None,
    withdraw: Annotated[
        str | None, create_option("Withdraw the model's comparison. The report shows the reason.", metavar="REASON")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show a real device's outputs beside FP32 and the simulation."""
    run_command("compare", locals())


def run_signoff(
    study: StudyPath,
    policy: Annotated[str | None, create_option("A TOML file of gates.", metavar="FILE")] = None,
    run: RunName = None,
    evidence: Annotated[
        str | None, create_option("simulated (default), toolchain after compile, or device after compare.")
    ] = None,
    compiled: Annotated[
        str | None, create_option("The compiler's output, to hash into the record.", metavar="FILE")
    ] = None,
    baseline: Baseline = None,
    approve: Annotated[str | None, create_option("Approve the latest report.", metavar="NAME")] = None,
    reject: Annotated[str | None, create_option("Reject the latest report.", metavar="NAME")] = None,
    note: Annotated[str, create_option("A reason to keep with the decision.")] = "",
    verify: Annotated[bool, create_option("Check that nothing in the record has changed.", "--verify")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a run against a policy, and write the report. Exits 0 on pass, 1 on fail and 3 if inconclusive."""
    options = {
        "study": study,
        "policy": policy,
        "run": run,
        "compiled": compiled,
        "as_json": as_json,
        "verbose": verbose,
    }
    if approve is not None or reject is not None:
        decision_options: dict[str, Any] = {"evidence": evidence, "baseline": baseline}
        decision_options |= {"approve": approve, "reject": reject, "note": note, "verify": verify}
        run_command("decide", options | decision_options, _record_decision)
    elif verify:
        run_command("verify", options)
    else:
        run_command("signoff", options | {"evidence": evidence, "baseline": baseline})


def _record_decision(
    study: str,
    note: str,
    verify: bool,
    approve: str | None = None,
    reject: str | None = None,
    run: str | None = None,
    **report_options: Any,
) -> Any:
    """Approve or reject the report of `run`. It is written first if it is missing or `report_options` are given."""
    from calibwb.report.standing import find_report
    from calibwb.study.storage import Study

    if verify or (approve is not None and reject is not None):
        raise InputError("--approve, --reject and --verify are separate steps. Give one at a time.")
    stored_study = Study(study)
    # If only an experiment has a report, a decision without --run must not apply to a report that nobody has seen.
    is_unambiguous = bool(run) or not stored_study.paths.experiment_reviews.exists()
    if report_options or (find_report(stored_study, run) is None and is_unambiguous):
        calibwb.signoff(study, run=run, **report_options)
    if approve is not None:
        return calibwb.decide(study, "approved", approve, note, run=run)
    return calibwb.decide(study, "rejected", reject or "", note, run=run)
