"""tune's default settings on other models, series and targets."""

from dataclasses import replace
from pathlib import Path

import accuracy
from cases import CASES, TIMESFM, Case, Results, Tables

_TAXI = "timeseries/nyc_taxi.csv"
_MINMAX_ARIES = {"target": str(Path(__file__).with_name("aries-minmax.toml"))}

TRANSFER_CASES = {
    "ttm-taxi": replace(CASES["ttm"], title="TTM-R2 on NYC taxi passengers", data=_TAXI),
    "ttm-few": replace(CASES["ttm"], title="TTM-R2 on 16 windows", samples=16),
    "ttm-aries": replace(CASES["ttm"], title="TTM-R2 for ARIES from weights alone", settings=_MINMAX_ARIES),
    "chronos-taxi": replace(CASES["chronos"], title="Chronos-Bolt Tiny on NYC taxi passengers", data=_TAXI),
    "timesfm": replace(TIMESFM, title="TimesFM 2.5 on 32 windows", samples=32, holdout=32, settings={}),
    "minilm": CASES["minilm"],
    "dinov2-32": replace(CASES["dinov2"], title="DINOv2 Small on 32 photos", samples=32, holdout=32),
}
ROW_TITLES = ["calibwb min-max", "calibwb tune"]


def measure_row(case: Case, title: str) -> Results:
    return accuracy.measure_row(case, title)


def build_tables(results: Results) -> Tables:
    rows = []
    for case in TRANSFER_CASES.values():
        runs = results.get(case.title, {})
        if not all(title in runs and not runs[title]["stopped"] for title in ROW_TITLES):
            continue
        minmax, tuned = (runs[title] for title in ROW_TITLES)
        rows.append(
            {
                "Model": case.title,
                "Samples": f"{case.samples} + {case.holdout}",
                "min-max": accuracy.format_sqnr(minmax),
                "`tune`": accuracy.format_sqnr(tuned),
                "Added FLOPs": f"{tuned['added_flops']:.0%}",
                "CPU time and memory": f"{tuned['cpu_seconds']:.0f} s, {tuned['megabytes'] / 1024:.1f} GB",
            }
        )
    return {"transfer": rows}
