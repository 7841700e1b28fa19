"""The time and accuracy of `tune --effort fast` beside the peers' recovery methods, as whole processes."""

import accuracy
from cases import Case, Results, Tables

# The row of the accuracy suite that calibwb runs against each peer's row.
_OWN_TITLES = {"RKNN mmse": "calibwb tune --effort fast for RKNN", "AIMET AdaRound": "calibwb tune --effort fast"}
ROW_TITLES = list(_OWN_TITLES)


def measure_row(case: Case, title: str) -> Results:
    return {"calibwb": accuracy.measure_row(case, _OWN_TITLES[title]), "peer": accuracy.measure_row(case, title)}


def _format_run(run: Results) -> str:
    if run["stopped"]:
        return f"stopped ({run['stopped']}) after {run['seconds']:.0f} s"
    return f"{run['seconds']:.1f} s, {run['centred']:.1f} dB ({run['quantizers']})"


def _build_row(model: str, title: str, result: Results) -> dict[str, str]:
    own = result["calibwb"]
    peer = result["peer"]
    # The process of RKNN's job also simulates the held-out samples, so only its build counts.
    peer = peer | {"seconds": peer.get("build_seconds", peer["seconds"])}
    ratio = "-" if own["stopped"] or peer["stopped"] else f"{peer['seconds'] / own['seconds']:.1f}x"
    return {
        "Model": model,
        "Peer": title,
        "`tune --effort fast`": _format_run(own),
        "The peer's run": _format_run(peer),
        "The peer's time": ratio,
    }


def build_tables(results: Results) -> Tables:
    rows = [_build_row(model, title, result) for model, runs in results.items() for title, result in runs.items()]
    return {"tuning-speed": rows}
