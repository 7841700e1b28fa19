"""The dashboard's response times on a study of 4,500 layers."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cases import Case
from workloads import DEEP_LAYER_COUNT, create_deep_workload, create_empty_directory

import calibwb

# The pages that every release has.
_PAGE_TITLES = ("Layers", "Outputs", "What if", "Data", "Overview")
_TIMEOUT_SECONDS = 120
_IDLE_APP_SELECTOR = '[data-testid="stApp"][data-test-script-state="notRunning"]'


def time_action(action: Callable[[], object], locator: Any) -> float:
    """Return the seconds from the start of `action` until `locator` matches."""
    start = time.perf_counter()
    action()
    while not locator.count():
        if time.perf_counter() - start > _TIMEOUT_SECONDS:
            raise TimeoutError(f"Nothing matched {locator} within {_TIMEOUT_SECONDS} s.")
        time.sleep(0.01)
    return time.perf_counter() - start


def _locate_finished_page(page: Any, title: str) -> Any:
    """Return a locator that matches once the script of the page `title` has run to its end."""
    return page.locator(_IDLE_APP_SELECTOR).get_by_role("heading", name=title, level=1)


def time_page_changes(study: Path, environment: dict[str, str]) -> dict[str, float]:
    """Return the seconds to show each page for the second time, with the server's variables set to `environment`."""
    from browser import get_page_link, launch_chromium, open_page, start_dashboard

    with launch_chromium() as context, start_dashboard(study.parent, study, env=environment) as address:
        page = context.new_page()
        page.goto(address)
        for title in _PAGE_TITLES:
            open_page(page, title)
        return {
            title: time_action(get_page_link(page, title).click, _locate_finished_page(page, title))
            for title in _PAGE_TITLES
        }


def measure_dashboard(_: Case) -> Iterator[tuple[str, str]]:
    from browser import expect, launch_chromium, open_page, start_dashboard

    directory = create_empty_directory("deep")
    study = directory / "study"
    calibwb.collect(**create_deep_workload(directory, DEEP_LAYER_COUNT), out=study, target="ort")
    calibwb.analyze(study)
    with launch_chromium() as context, start_dashboard(directory, study) as address:
        page = context.new_page()
        open_dashboard = partial(page.goto, address, wait_until="commit")
        first_page_seconds = time_action(open_dashboard, _locate_finished_page(page, "Overview"))
        yield f"Dashboard on {DEEP_LAYER_COUNT:,} layers, first page", f"{first_page_seconds:.1f} s"
        open_page(page, "Layers")
        layer_seconds = []
        for _click in range(5):
            button = page.get_by_role("button", name="block").last
            button.scroll_into_view_if_needed()
            heading = page.get_by_role("heading", name=button.inner_text().split()[-1], exact=True)
            layer_seconds.append(time_action(partial(button.dispatch_event, "click"), heading))
            expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
            page.wait_for_timeout(1000)
        yield "Opening a layer", f"{min(layer_seconds):.2f} to {max(layer_seconds):.2f} s"
