"""Background jobs: the queue by itself, and in the browser."""

import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from browser import click_button, expect, get_job_bar, open_page, wait_for_job, wait_until_idle

import calibwb
from calibwb.ui.jobs import Job, JobQueue

# A transform that records its process, and blocks until the file `release` exists.
BLOCKING_TRANSFORM = """
import os, time
from pathlib import Path

def transform(item):
    directory = Path(__file__).parent
    (directory / f"{os.getpid()}.pid").touch()
    while not (directory / "release").exists():
        time.sleep(0.05)
    return item
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def blocked_collection(open_dashboard, small_study):
    """The Start page, after a double click that started a collection which blocks in its transform."""
    directory = small_study.parent
    (directory / "blocking.py").write_text(BLOCKING_TRANSFORM)
    page = open_dashboard(small_study, "start")
    page.get_by_label("Model", exact=True).fill(str(directory / "model.onnx"))
    page.get_by_label("Data", exact=True).fill(str(directory / "data.npz"))
    page.get_by_label("New study's directory").fill(str(directory / "created"))
    page.get_by_text("Labels, columns, images").click()
    page.get_by_label("Any other setting").fill(f'transform = "{directory}/blocking.py:transform"')
    page.get_by_role("button", name="Collect and analyze").dblclick()
    wait_until(lambda: any(directory.glob("*.pid")))
    return page


def test_job_survives_second_click_page_change_and_reload(blocked_collection, small_study):
    page = blocked_collection
    click_button(page, "Collect and analyze")
    open_page(page, "Data")
    expect(page.get_by_role("heading", level=1)).to_be_in_viewport()
    expect(get_job_bar(page).get_by_role("progressbar")).to_be_in_viewport()
    page.reload()
    expect(get_job_bar(page).get_by_text("Collection (created):")).to_be_in_viewport()
    (small_study.parent / "release").touch()
    wait_for_job(page, "Collection")
    assert len(list(small_study.parent.glob("*.pid"))) == 1
    expect(page.get_by_role("heading", name="Data", level=1)).to_be_visible()
    page.get_by_role("link", name="Show the result").click()
    expect(page.get_by_test_id("stSidebar").get_by_text("created ·")).to_be_visible()
    expect(page.get_by_text("Where the error comes from")).to_be_visible()


def test_cancel_stops_the_process_and_leaves_no_files(blocked_collection, small_study):
    page = blocked_collection
    click_button(page, "Cancel")
    wait_for_job(page, "Collection", "was cancelled")
    (pid_file,) = small_study.parent.glob("*.pid")
    assert not psutil.pid_exists(int(pid_file.stem))
    assert not list(small_study.parent.glob("*created*"))
    page.get_by_role("button", name="Dismiss").click()
    wait_until_idle(page)
    expect(get_job_bar(page)).to_have_count(0)


def test_writers_of_one_study_run_in_order(tmp_path):
    queue = JobQueue()
    first, second, third = (queue.submit_job(Job(title, "a", partial(time.sleep, 600))) for title in "123")
    last = queue.submit_job(Job("4", "a", partial(max, 1, 2)))
    reader = queue.submit_job(Job("5", "a", partial(int, "x"), is_exclusive=False))
    other_study = queue.submit_job(Job("1", "b", partial(calibwb.analyze, tmp_path)))
    assert queue.submit_job(Job("1", "a", print)) is first
    queue.cancel_job(third)
    wait_until(lambda: not (third.is_active or reader.is_active or other_study.is_active))
    assert [job.state for job in (first, second, third, last)] == ["running", "queued", "cancelled", "queued"]
    assert reader.is_internal_error and "ValueError" in reader.error
    assert not other_study.is_internal_error and "is not a study" in other_study.error
    queue.cancel_job(second)
    queue.cancel_job(first)
    wait_until(lambda: not last.is_active)
    assert (first.state, last.state, last.result) == ("cancelled", "succeeded", 2)


def test_server_exit_does_not_wait_for_a_job():
    script = (
        "import functools, multiprocessing, time\n"
        "from calibwb.ui import jobs\n"
        "jobs._PRELOADED_MODULES.clear()\n"
        "jobs.JOB_QUEUE.submit_job(jobs.Job('Sleep', '', functools.partial(time.sleep, 90)))\n"
        "while not multiprocessing.active_children(): time.sleep(0.01)\n"
        "print(multiprocessing.active_children()[0].pid)\n"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, timeout=60)
    assert not psutil.pid_exists(int(process.stdout))
