"""Approvals and rejections: an append-only log whose lines form a hash chain."""

from pathlib import Path
from typing import Literal

from calibwb.approval.gates.verdicts import Verdict
from calibwb.approval.hashes import EXPERIMENT, Hashes, find_changed_keys
from calibwb.common.atomic_io import write_text_atomically
from calibwb.common.errors import wrap_as_input_error
from calibwb.common.hashing import hash_text
from calibwb.common.record import FrozenModel


class ApprovalRecord(FrozenModel):
    """`covers` holds the hashes of what was decided on. `stale` names those that have changed since."""

    decision: Literal["approved", "rejected"]
    name: str
    time: str
    note: str
    verdict: Verdict
    covers: dict[str, str]
    seal: str = ""
    stale: list[str] = []

    def compute_chain_hash(self, previous_hash: str) -> str:
        return hash_text(previous_hash + self.model_dump_json(exclude={"seal", "stale"}))


def read_decisions(path: Path) -> list[ApprovalRecord]:
    """Return the log at `path`, oldest first."""
    with wrap_as_input_error(f"{path} is damaged", "Restore it from a copy."):
        return list(map(ApprovalRecord.model_validate_json, path.read_bytes().splitlines())) if path.exists() else []


def select_decisions(log: list[ApprovalRecord], run_name: str, hashes: Hashes) -> list[ApprovalRecord]:
    """Return the decisions that concern the report of `run_name`, each with its staleness against `hashes`.

    A decision on an experiment concerns only that run. An experiment's report lists no other decision.
    """
    subjects = {hash_text(run_name), hashes.get(EXPERIMENT)}
    selected = (item for item in log if item.covers.get(EXPERIMENT) in subjects)
    return [item.replace(stale=find_changed_keys(item.covers, hashes)) for item in selected]


def append_decision(path: Path, decision: ApprovalRecord) -> None:
    """Call with the review lock held. The earlier lines are kept byte for byte."""
    earlier = read_decisions(path)
    chained = decision.replace(seal=decision.compute_chain_hash(earlier[-1].seal if earlier else ""))
    lines = path.read_text(encoding="utf-8").removesuffix("\n") + "\n" if earlier else ""
    write_text_atomically(path, lines + chained.model_dump_json(exclude={"stale"}) + "\n")


def find_hash_chain_violations(decisions: list[ApprovalRecord]) -> list[ApprovalRecord]:
    """Return the decisions whose `seal` does not follow from their content and the preceding `seal`."""
    pairs = zip(decisions, ["", *(item.seal for item in decisions)], strict=False)
    return [item for item, previous_hash in pairs if item.seal != item.compute_chain_hash(previous_hash)]
