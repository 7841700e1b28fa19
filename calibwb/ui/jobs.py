"""Background jobs. They belong to the server process, so they outlive a rerun, a page change and a reload."""

import atexit
import logging
import multiprocessing
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.subprocess_runner import run_in_subprocess

logger = logging.getLogger(__name__)

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]

# Jobs fork from a process that has imported these, which saves each job the import of torch.
_PRELOADED_MODULES = ["calibwb.ui.app", "calibwb.workflows.collect", "calibwb.workflows.tune"]
_CANCEL_TIMEOUT_SECONDS = 5
_MAX_FINISHED_JOBS = 50


@dataclass(eq=False)
class Job:
    """One call of `function` in a subprocess.

    Attributes:
        title: A noun phrase such as "Tuning". With `study`, it identifies the job among the active ones.
        study: The absolute path of the study that the job reads or writes.
        function: A picklable function without parameters.
        describe: Returns the message of a successful job from its result. None shows no message.
        select: Returns the arguments of `navigate_to` that show the result.
        origin: The study and the page that were open when the job was submitted.
        is_exclusive: Whether the job waits for the earlier exclusive jobs of `study`, as a writer must.
        error: The message of an InputError, or with `is_internal_error` a traceback.
    """

    title: str
    study: str
    function: Callable[[], Any]
    describe: Callable[[Any], str] | None = None
    select: Callable[[Any], Mapping[str, str]] | None = None
    origin: tuple[str, str] = ("", "")
    is_exclusive: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: JobState = "queued"
    step: str = "Starting"
    fraction: float = 0.0
    start_time: float = field(default_factory=time.monotonic)
    result: Any = None
    error: str = ""
    is_internal_error: bool = False
    is_cancel_requested: bool = False
    is_dismissed: bool = False
    cancel_sender: Connection | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    def update_progress(self, step: str, done: int, total: int) -> None:
        self.step = step
        self.fraction = min(done / total, 1.0) if total else 0.0


class JobQueue:
    """Runs each job in a thread that waits for its subprocess. Its methods are thread-safe."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._condition = threading.Condition()

    def list_jobs(self) -> list[Job]:
        """Return the active and the recently finished jobs, oldest first."""
        with self._condition:
            return list(self._jobs)

    def find_latest_job(self, title: str, study: str) -> Job | None:
        return next((job for job in reversed(self.list_jobs()) if (job.title, job.study) == (title, study)), None)

    def submit_job(self, job: Job) -> Job:
        """Start `job` and return it, or return the active job that has its title and study."""
        with self._condition:
            previous = self.find_latest_job(job.title, job.study)
            if previous and previous.is_active:
                return previous
            if previous:
                self._jobs.remove(previous)
            expired = [item for item in self._jobs if not item.is_active][:-_MAX_FINISHED_JOBS]
            self._jobs = [*(item for item in self._jobs if item not in expired), job]
        threading.Thread(target=self._run_job, args=(job,), name=f"job-{job.id}", daemon=True).start()
        return job

    def cancel_job(self, job: Job) -> None:
        """Interrupt `job` as Ctrl-C does, so that it removes its temporary files."""
        with self._condition:
            job.is_cancel_requested = True
            if job.cancel_sender:
                job.cancel_sender.close()
            self._condition.notify_all()

    def cancel_all_jobs(self) -> None:
        with self._condition:
            for job in self._jobs:
                self.cancel_job(job)

    def _is_blocked(self, job: Job) -> bool:
        earlier = self._jobs[: self._jobs.index(job)]
        return job.is_exclusive and any(
            item.is_active and item.is_exclusive and item.study == job.study for item in earlier
        )

    def _run_job(self, job: Job) -> None:
        with self._condition:
            self._condition.wait_for(lambda: job.is_cancel_requested or not self._is_blocked(job))
            if job.is_cancel_requested:
                job.state = "cancelled"
                self._condition.notify_all()
                return
            receiver, sender = multiprocessing.Pipe(duplex=False)
            job.cancel_sender = sender
            job.start_time = time.monotonic()
            job.state = "running"
        state = _execute_job(job, receiver)
        logger.info("The job '%s' of %s %s", job.title, job.study, state)
        with self._condition:
            sender.close()
            job.state = state
            self._condition.notify_all()


def _execute_job(job: Job, cancel_receiver: Connection) -> JobState:
    """Run `job` to its end, store its result or error, and return its final state."""
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    try:
        with cancel_receiver, progress.register_listener(job.update_progress):
            job.result = run_in_subprocess(partial(_call_cancellable, job.function, cancel_receiver), "forkserver")
    except Exception as error:
        job.error = str(error)
        job.is_internal_error = not isinstance(error, InputError)
        return "cancelled" if job.is_cancel_requested else "failed"
    return "succeeded"


def _call_cancellable(function: Callable[[], Any], cancel_receiver: Connection) -> Any:
    threading.Thread(target=_terminate_on_close, args=(cancel_receiver,), daemon=True).start()
    return function()


def _terminate_on_close(cancel_receiver: Connection) -> None:
    """Stop this process when the server closes the pipe, which it also does by exiting."""
    with suppress(EOFError):
        cancel_receiver.recv_bytes()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    # Python handles no signal during a native call.
    time.sleep(_CANCEL_TIMEOUT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


JOB_QUEUE = JobQueue()
# Otherwise multiprocessing's own exit handler, which runs after this one, would wait for every job to finish.
atexit.register(JOB_QUEUE.cancel_all_jobs)
