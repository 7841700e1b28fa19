"""python benchmarks/run.py [SUITE ...] [--only MODEL ...] [--rows TITLE ...]

Measures, stores the results in benchmarks/results/, and rewrites the tables of docs/benchmarks.md from them.
With CALIBWB_BENCHMARK_SCALE=0.01, the suites `ratios` and `scaling` run on small workloads and store nothing.
"""

import argparse
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from cases import CASES, DEVELOPMENT_CASES, RECOVERY_CASES, ROOT, Results
from process import TELEMETRY_OFF
from toolchains import TOOLCHAIN_CASES
from transfer import TRANSFER_CASES
from workloads import SCALE

from calibwb.engine.int8_kernels import has_exact_int8_products

_ALL_CASES: dict[str, Any] = {**CASES, **RECOVERY_CASES, **TOOLCHAIN_CASES, **TRANSFER_CASES}
# Each suite is a module with build_tables(results), and with measure_case(case) or else ROW_TITLES and
# measure_row(case, title). These are its models.
SUITES = {
    "speed": [*CASES, "yolox"],
    "tuning_speed": ["ttm", "yolox"],
    "ratios": ["ttm"],
    "scaling": ["ttm"],
    "accuracy": [*DEVELOPMENT_CASES, *RECOVERY_CASES],
    "transfer": list(TRANSFER_CASES),
    "commands": ["ttm", "resnet"],
    "sampling": ["ttm", "chronos", "minilm"],
    "forecasters": ["ttm"],
    "limits": ["ttm"],
    "toolchains": list(TOOLCHAIN_CASES),
    "gpu": ["ttm"],
}


def format_markdown_table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def replace_table(marker: str, table: str) -> None:
    """Replace the text between `<!-- marker -->` and `<!-- end -->` in the manual."""
    pattern = rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)"
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(re.sub(pattern, lambda match: match[1] + table + match[2], page.read_text()))


def run_suite(name: str, case_names: list[str], row_titles: list[str]) -> None:
    """With `row_titles`, only those rows are measured. The other stored rows of each case are kept."""
    suite = importlib.import_module(name)
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for case in (_ALL_CASES[key].prepare_files() for key in SUITES[name] if key in case_names):
        titles = row_titles or _list_row_titles(name)
        if not titles:
            results[case.title] = suite.measure_case(case)
            _store_results(path, results)
        for title in titles:
            results.setdefault(case.title, {})[title] = suite.measure_row(case, title)
            _store_results(path, results)
    for marker, rows in suite.build_tables(results).items():
        if rows:
            table = format_markdown_table(rows)
            print(table)
            if SCALE == 1:
                replace_table(marker, table)


def _list_row_titles(suite_name: str) -> list[str]:
    return getattr(importlib.import_module(suite_name), "ROW_TITLES", [])


def _store_results(path: Path, results: Results) -> None:
    if SCALE == 1:
        path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    os.environ.update(TELEMETRY_OFF)
    parser = argparse.ArgumentParser(usage=__doc__)
    default_suites = [name for name in SUITES if name != "gpu"]
    parser.add_argument("suites", nargs="*", default=default_suites, help=f"any of: {', '.join(SUITES)}")
    parser.add_argument(
        "--only",
        nargs="*",
        default=list(_ALL_CASES),
        choices=list(_ALL_CASES),
        help="with none, only rewrite the tables",
    )
    parser.add_argument("--rows", nargs="+", default=[], help="the rows to measure, of a suite that has ROW_TITLES")
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"unknown suite {name!r}; choose from {list(SUITES)}")
        if unknown_titles := set(arguments.rows).difference(_list_row_titles(name)):
            parser.error(f"the suite {name} has no row {min(unknown_titles)!r}; it has {_list_row_titles(name)}")
    print(f"Integer kernels (VNNI): {has_exact_int8_products()}")
    for name in arguments.suites:
        run_suite(name, arguments.only, arguments.rows)


if __name__ == "__main__":
    main()
