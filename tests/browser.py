"""The dashboard in real Chromium."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

# Background requests are disabled, and only the loopback address resolves.
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=120_000)


@contextmanager
def start_dashboard(directory, study="", command=("calibwb", "dashboard", "{study}", "--port={port}"), env=None):
    """The address of a running dashboard."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [part.format(study=study, port=port) for part in command]
    with subprocess.Popen(
        [sys.executable, "-m", *arguments], cwd=directory, env=env, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def launch_chromium():
    """Yield a browser context. Its pages share one HTTP cache, so only the first loads the frontend in full."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS) as browser,
    ):
        yield browser.new_context(viewport={"width": 1440, "height": 1000}, reduced_motion="reduce")


def wait_until_idle(page):
    """Wait until the page's script has run to its end, without an exception."""
    page.wait_for_timeout(300)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
    expect(page.get_by_test_id("stSkeleton")).to_have_count(0)
    assert not page.get_by_test_id("stException").all_inner_texts()


def get_page_link(page, title):
    return page.get_by_test_id("stSidebar").get_by_role("link", name=title)


def open_page(page, title):
    get_page_link(page, title).click()
    expect(page.get_by_role("heading", name=title, level=1)).to_be_visible()
    wait_until_idle(page)


def click_button(page, name):
    page.get_by_role("button", name=name).click()
    wait_until_idle(page)


def select_option(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("option", name=option, exact=True).click()
    wait_until_idle(page)


def get_job_bar(page):
    return page.locator(".st-key-jobs")


def wait_for_job(page, title, outcome="finished"):
    """Wait until the job `title` ends, and assert its `outcome`: "finished", "failed" or "was cancelled"."""
    pattern = re.compile(rf"{re.escape(title)}( \(.*\))? (finished|failed|was cancelled)")
    message = get_job_bar(page).get_by_test_id("stAlert").filter(has_text=pattern)
    expect(message).to_be_visible()
    wait_until_idle(page)
    expect(message).to_be_visible()
    assert pattern.search(message.inner_text())[2] == outcome, message.inner_text()
