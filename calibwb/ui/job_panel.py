"""Start background jobs, and show their progress and outcome in a bar at the bottom of every page."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import streamlit as st

from calibwb.common.errors import InputError
from calibwb.ui import session_state, widgets
from calibwb.ui.jobs import JOB_QUEUE, Job

_POLL_INTERVAL_SECONDS = 0.5


def start_job(
    title: str,
    function: Callable[[], Any],
    *,
    describe: Callable[[Any], str] | None = lambda _: "",
    select: Callable[[Any], Mapping[str, str]] | None = None,
    study: str | None = None,
    is_exclusive: bool = True,
) -> NoReturn:
    """Run `function` in a subprocess unless a job of this title is active for the study, and rerun the page.

    Args:
        title: A noun phrase such as "Tuning".
        function: A picklable function, such as `partial(calibwb.tune, study.path)`.
        describe: Returns the text after "TITLE finished." from the result. None shows no message on success.
        select: Returns the arguments of `navigate_to` that show the result. They apply at once if the browser is
            still on the page that started the job, and otherwise through a link beside the message.
        study: The absolute path of the job's study. The default is the open one.
        is_exclusive: Whether the job waits for the study's earlier jobs. False suits a job that writes nothing.
    """
    job = Job(title, study or st.session_state.study, function, describe, select, _get_location(), is_exclusive)
    _get_watched_jobs()[JOB_QUEUE.submit_job(job).id] = None
    st.rerun()


def find_job(title: str) -> Job | None:
    """Return the open study's latest job of this title, in any state."""
    return JOB_QUEUE.find_latest_job(title, st.session_state.study)


def is_job_active(title: str) -> bool:
    job = find_job(title)
    return job is not None and job.is_active


def show_job_button(label: str, title: str, *, disabled: bool = False, **options: Any) -> bool:
    """Show a button that is disabled while the job `title` is active, and return whether it was clicked."""
    options.setdefault("type", "primary")
    return st.button(label, disabled=disabled or is_job_active(title), **options)


@contextmanager
def catch_input_errors() -> Iterator[None]:
    """Show an InputError or OSError in the bar, which is in view at any scroll position, and continue the page."""
    try:
        yield
    except (InputError, OSError) as error:
        with st.bottom:
            widgets.show_error(str(error))


def _get_location() -> tuple[str, str]:
    return st.session_state.study, st.session_state.get("page", "")


def _get_watched_jobs() -> dict[str, str | None]:
    """Return the jobs that this browser session has shown, each with the page that first showed its outcome."""
    watched: dict[str, str | None] = st.session_state.setdefault("watched_jobs", {})
    return watched


def _list_visible_jobs() -> list[Job]:
    study = st.session_state.study
    watched = _get_watched_jobs()
    jobs = [job for job in JOB_QUEUE.list_jobs() if not job.is_dismissed]
    return [job for job in jobs if job.id in watched or study in (job.study, job.origin[0])]


def show_jobs() -> None:
    """Show the bar. A job that succeeded while the browser stayed on its page also selects its result."""
    jobs = _list_visible_jobs()
    active = [job for job in jobs if job.is_active]
    finished = [job for job in jobs if job not in active]
    _get_watched_jobs().update(dict.fromkeys(job.id for job in active))
    for job in finished:
        _acknowledge_job(job)
    finished = [job for job in finished if not job.is_dismissed]
    if not active and not finished:
        return
    with st.bottom, st.container(key="jobs"):
        for job in finished:
            _show_outcome(job)
        if active:
            _show_active_jobs(active)


def _acknowledge_job(job: Job) -> None:
    """Select the result of `job` once, and dismiss a message other than an error after a page change."""
    watched = _get_watched_jobs()
    page = st.session_state.page
    if watched.get(job.id) is not None:
        job.is_dismissed = job.state != "failed" and watched[job.id] != page
        return
    was_watched = job.id in watched
    watched[job.id] = page
    if job.state != "succeeded":
        return
    job.is_dismissed = job.describe is None
    if job.select and was_watched and job.origin == _get_location():
        watched[job.id] = job.select(job.result).get("page", page)
        session_state.navigate_to(**_get_result_selections(job))
        st.rerun()


def _get_result_selections(job: Job) -> dict[str, str]:
    selections = {"page": job.origin[1], "study": job.study}
    if job.study != st.session_state.study:
        selections["run"] = ""
    return selections | dict(job.select(job.result) if job.select else {})


def _is_result_shown(job: Job) -> bool:
    selections = _get_result_selections(job).items()
    return all(value == st.session_state.get(key, st.query_params.get(key)) for key, value in selections if value)


def _format_title(job: Job) -> str:
    return job.title if job.study == st.session_state.study else f"{job.title} ({Path(job.study).name})"


@st.fragment(run_every=_POLL_INTERVAL_SECONDS)
def _show_active_jobs(jobs: list[Job]) -> None:
    # A late timer event carries the page that was open before the outcome was shown, so it must not rerun the app.
    if any(not job.is_active and _get_watched_jobs()[job.id] is None for job in jobs):
        st.rerun()
    for job in jobs:
        minutes, seconds = divmod(int(time.monotonic() - job.start_time), 60)
        status = f"{job.step} · {minutes}:{seconds:02d}"
        if job.is_cancel_requested:
            status = "Cancelling"
        elif job.state == "queued":
            status = "Waiting for the study's earlier job"
        with st.container(horizontal=True, vertical_alignment="bottom"):
            title = widgets.escape_markdown(_format_title(job))
            st.progress(job.fraction, f"**{title}:** {widgets.escape_markdown(status)}")
            st.button(
                "Cancel",
                f"cancel-{job.id}",
                disabled=job.is_cancel_requested,
                on_click=JOB_QUEUE.cancel_job,
                args=[job],
            )


def _show_outcome(job: Job) -> None:
    title = widgets.escape_markdown(_format_title(job))
    with st.container(horizontal=True, vertical_alignment="center"):
        if job.state == "cancelled":
            st.warning(f"**{title} was cancelled.**")
        elif job.is_internal_error:
            st.error(f"**{title} failed** on a bug in calibwb. Please report it with the traceback.")
            st.popover("Traceback", key=f"traceback-{job.id}").code(job.error, language=None)
        elif job.state == "failed":
            st.error(f"**{title} failed.** {widgets.format_message(job.error)}")
        elif job.describe:
            # Not green: a job that finishes may report a failing verdict.
            st.info(f"**{title} finished.** {widgets.format_message(job.describe(job.result))}")
            if not _is_result_shown(job):
                selections = _get_result_selections(job)
                session_state.show_page_link(selections.pop("page"), "Show the result", disabled=False, **selections)
        st.button("Dismiss", f"dismiss-{job.id}", on_click=setattr, args=[job, "is_dismissed", True])
