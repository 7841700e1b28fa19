"""Distribute a job's samples over threads or a Dask cluster, with checkpoints from which it resumes."""

import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from calibwb.common import progress
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.plugins import import_optional_dependency
from calibwb.engine import batch_sizing
from calibwb.engine.checkpoints import load_checkpoint, save_checkpoint
from calibwb.engine.tf32 import disable_tf32
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator

logger = logging.getLogger(__name__)


# Freeing a block of this size raises glibc's dynamic mmap threshold, so that batches reuse heap pages.
_MMAP_THRESHOLD_BYTES = 31 * 2**20
# Checkpoints are this far apart, or further if writing them would take over this fraction of the time.
_CHECKPOINT_INTERVAL_SECONDS = 2
_MAX_CHECKPOINT_TIME_FRACTION = 0.02
# Over one, so that no worker is idle while the oldest shard is awaited, merged and saved.
_PENDING_SHARDS_PER_WORKER = 1.5
# The accumulator key of the sample indices that a checkpoint covers.
_COMPLETED_KEY = "rows:done"


class BatchJob(Protocol):
    """A computation on batches whose results merge. It must be picklable, to run on a cluster.

    A job that computes gradients sets `gradients = True`.
    """

    title: str

    @property
    def graph(self) -> Graph: ...

    def measure(self, batch: Any, accumulator: Accumulator) -> None: ...


@dataclass(frozen=True)
class ExecutionConfig:
    """The device, memory limit in bytes, batch size and cluster address. They affect results only by float rounding."""

    device: str = "cpu"
    memory: int | None = None
    batch: int | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise InputError(f"`device={self.device!r}` is unknown. Use cpu, cuda or cuda:N.")
        if self.local_device == "cpu":
            return
        if not torch.cuda.is_available():
            raise InputError(
                "`device='cuda'` needs a GPU and a CUDA build of torch. Install one, or use `device='cpu'`."
            )
        if int(self.device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
            raise InputError(f"`device={self.device!r}` does not exist. Use cuda:N with N from 0 to {count - 1}.")

    @property
    def local_device(self) -> str:
        """The device of this process. A cluster's client needs no GPU."""
        return "cpu" if self.cluster else self.device

    def choose_thread_and_batch_size(self, graph: Graph, gradients: bool = True) -> tuple[int, int]:
        """Return the thread count and each thread's batch size."""
        available_bytes = batch_sizing.get_available_memory_bytes(graph, self.local_device, self.memory)
        return batch_sizing.choose_thread_and_batch_size(graph, self.device, available_bytes, self.batch, gradients)

    def choose_shard_size(self, graph: Graph) -> int:
        """Return the preferred number of samples in a shard."""
        return batch_sizing.choose_shard_size(graph)


def run_job(
    job: BatchJob,
    load: Callable[[Sequence[int]], Any],
    indices: Sequence[int],
    config: ExecutionConfig,
    checkpoint: Path | None = None,
) -> Accumulator:
    """Run `job` on the samples `indices` and return the merged result. It resumes from and updates `checkpoint`."""
    total = load_checkpoint(checkpoint) if checkpoint and checkpoint.exists() else Accumulator()
    completed = set(total[_COMPLETED_KEY].tolist()) if _COMPLETED_KEY in total else set()
    if completed:
        logger.info("%s: %d of %d samples are in the checkpoint", job.title, len(completed), len(indices))
    if remaining := [index for index in indices if index not in completed]:
        progress.report_progress(job.title, len(completed), len(indices))
    next_save_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
    needs_save = False
    try:
        with closing(_run_shards(job, load, remaining, config)) as results:
            for shard, accumulator in results:
                # An interruption during the merge leaves `total` inconsistent, and it must not be saved.
                needs_save = False
                total = total.merge(accumulator) if total.arrays else accumulator
                total.update(_COMPLETED_KEY, np.array(shard))
                needs_save = True
                if checkpoint and time.monotonic() > next_save_time:
                    next_save_time = _save_and_schedule(total, checkpoint)
                    needs_save = False
                progress.report_progress(job.title, len(total[_COMPLETED_KEY]), len(indices))
    finally:
        if checkpoint and needs_save:
            save_checkpoint(total, checkpoint)
    total.arrays.pop(_COMPLETED_KEY, None)
    return total


def _save_and_schedule(total: Accumulator, checkpoint: Path) -> float:
    """Save `total`, and return the time at which the next checkpoint is due."""
    start_time = time.monotonic()
    save_checkpoint(total, checkpoint)
    end_time = time.monotonic()
    return end_time + max(_CHECKPOINT_INTERVAL_SECONDS, (end_time - start_time) / _MAX_CHECKPOINT_TIME_FRACTION)


def _run_shards(
    job: BatchJob, load: Callable[[Sequence[int]], Any], indices: list[int], config: ExecutionConfig
) -> Generator[tuple[list[int], Accumulator], None, None]:
    """Yield each shard's sample indices and result, in the order of `indices`, so that float sums are reproducible."""
    if not indices:
        return
    thread_count, batch_size = config.choose_thread_and_batch_size(job.graph, getattr(job, "gradients", False))
    workers = _connect_cluster(job, config.cluster) if config.cluster else _start_threads(job, thread_count)
    with workers as (submit, worker_count):
        logger.info("%s: %d samples, %d workers, batch size %d", job.title, len(indices), worker_count, batch_size)
        batches_per_shard = max(config.choose_shard_size(job.graph) // batch_size, 1)
        min_shard_size = min(batch_sizing.choose_min_batch_size(job.graph), batch_size)
        shard_size = min(batches_per_shard * batch_size, max(math.ceil(len(indices) / worker_count), min_shard_size))
        shards = (indices[start : start + shard_size] for start in range(0, len(indices), shard_size))
        pending: deque[tuple[list[int], Any]] = deque()
        for shard in shards:
            batches = [load(shard[start : start + batch_size]) for start in range(0, len(shard), batch_size)]
            pending.append((shard, submit(batches)))
            if len(pending) > _PENDING_SHARDS_PER_WORKER * worker_count:
                oldest_shard, future = pending.popleft()
                yield oldest_shard, future.result()
        yield from ((shard, future.result()) for shard, future in pending)


@contextmanager
def _connect_cluster(job: BatchJob, address: str) -> Iterator[tuple[Callable[[list[Any]], Any], int]]:
    """Yield a function that submits one shard to the Dask cluster at `address`, and the cluster's thread count."""
    with wrap_as_input_error(f"Cannot use the Dask cluster at {address}", "Check the address and its workers."):
        client = import_optional_dependency("distributed").Client(address, timeout=10, set_as_default=False)
        client.wait_for_workers(1, timeout=30)
    with client, client.get_executor(pure=False, retries=2) as pool:
        # Broadcast the job, so that a failed worker loses only its current shard.
        [shared_job] = client.scatter([job], broadcast=True, hash=False)
        yield (lambda batches: pool.submit(measure_shard, shared_job, batches)), sum(client.nthreads().values())


@contextmanager
def _start_threads(job: BatchJob, thread_count: int) -> Iterator[tuple[Callable[[list[Any]], Any], int]]:
    """Yield a function that submits one shard to a thread pool, and `thread_count`."""
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    stop = threading.Event()
    # One shard per core is faster than intra-op parallelism, because most tensors are small.
    intra_op_thread_count = batch_sizing.count_cpu_cores() // thread_count
    with (
        use_torch_threads(min(intra_op_thread_count, torch.get_num_threads())),
        ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(intra_op_thread_count,)) as pool,
    ):
        try:
            yield (lambda batches: pool.submit(measure_shard, job, batches, stop)), thread_count
        finally:
            stop.set()


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count, and restore the caller's on exit."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(original_thread_count)


def measure_shard(job: BatchJob, batches: list[Any], stop: threading.Event | None = None) -> Accumulator:
    """Run `job` on `batches` in a worker thread or cluster process. Batches are skipped once `stop` is set."""
    accumulator = Accumulator()
    for batch in batches:
        if not (stop and stop.is_set()):
            try:
                # The engine disables TF32 for each forward kernel; this also covers gradients and the job's products.
                with disable_tf32(torch.backends.cuda.is_built()):
                    job.measure(batch, accumulator)
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"The GPU's memory ran out during '{job.title}'. Use a smaller `memory` or `batch`."
                ) from error
    return accumulator
