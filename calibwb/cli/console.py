"""Build terminal text, in which a user's names are never interpreted as markup or control sequences."""

import io
import shutil
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from calibwb.common.findings import Finding
from calibwb.common.formatting import replace_control_characters

MAX_TABLE_ROWS = 10
# The style of each severity and verdict.
STYLES = {"error": "red", "fail": "red", "warning": "yellow", "inconclusive": "yellow", "pass": "green", "note": "dim"}
_DEFAULT_WIDTH = 140


class ConsoleWriter:
    def __init__(self, use_colour: bool) -> None:
        self._buffer = io.StringIO()
        width = shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns
        self._console = Console(file=self._buffer, force_terminal=use_colour, width=width)

    def get_text(self) -> str:
        return "".join(f"{line.rstrip()}\n" for line in self._buffer.getvalue().strip("\n").splitlines())

    def write_heading(self, text: str, style: str = "") -> None:
        self._console.print()
        self.write_line(text, f"bold {style}")

    def write_line(self, text: str, style: str = "", indent: int = 0) -> None:
        self._console.print(Padding(_create_text(text, style), (0, 0, 0, indent), expand=False))

    def write_list(self, items: Iterable[str]) -> None:
        for item in items:
            self.write_line(f"- {item}")

    def write_command(self, text: str) -> None:
        """Write `text` without wrapping, so that it can be copied."""
        self._console.print(_create_text(f"  {text}", "cyan"), soft_wrap=True)

    def write_table(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Write `rows`, whose keys are the column headings. No rows give no output."""
        cells = [{heading: str(value) for heading, value in row.items()} for row in rows]
        if not cells:
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, heading in enumerate(cells[0]):
            is_numeric = all(_is_numeric_cell(row[heading]) for row in cells)
            is_right_aligned = is_numeric and index > 0
            table.add_column(
                heading, justify="right" if is_right_aligned else "left", overflow="fold", no_wrap=is_numeric
            )
        for row in cells:
            table.add_row(*(_create_text(cell, STYLES.get(cell, "")) for cell in row.values()))
        self._console.print()
        self._console.print(table)

    def write_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.write_heading(f"{finding.severity}: {finding.title}", STYLES[finding.severity])
            self.write_line(finding.message, indent=2)
            if finding.fix:
                self.write_command(finding.fix)


def _create_text(text: str, style: str) -> Text:
    return Text(replace_control_characters(text), style)


def _is_numeric_cell(cell: str) -> bool:
    return cell.lstrip("+-")[:1].isdigit() or cell in ("-", "exact")
