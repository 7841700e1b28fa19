"""Coverage sampling against random sampling."""

from itertools import product

import numpy as np
from cases import DATA_DIRECTORY, Case, Results, Tables

import calibwb


def measure_case(case: Case) -> Results:
    """Return the min-max SQNR for each seed. Both methods have the same held-out samples for a seed."""
    study = case.directory / "sampled"
    results: Results = {}
    for count, sampling, seed in product((32, 128), ("random", "coverage"), (1, 2, 3)):
        settings: Results = {"samples": count, "holdout": case.holdout // 4, "seed": seed, "sampling": sampling}
        calibwb.collect(
            case.model, DATA_DIRECTORY / case.data, study, overwrite=True, **case.collect_settings | settings
        )
        results.setdefault(f"{sampling}, {count}", []).append(calibwb.analyze(study).outputs[0].sqnr_db)
    return results


def build_tables(results: Results) -> Tables:
    rows = [
        {"Model": model} | {method: f"{np.mean(values):.1f} dB" for method, values in methods.items()}
        for model, methods in results.items()
    ]
    return {"sampling": rows}
