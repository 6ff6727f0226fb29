"""Handing work to a Dask cluster, which does all the scheduling."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from worldprobe.errors import InputError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

log = logging.getLogger("worldprobe")

_CONNECT_SECONDS = 15
_LOOK_SECONDS = 1.0
_REMIND_SECONDS = 300.0
_WORKER_COMMAND = "dask worker {} --nthreads 1 --memory-limit 0"
# A job has its process to itself: PyTorch's threads, random state and memory are all the process's.
_ONE_AT_A_TIME = threading.Lock()


def _alone(work: Callable[..., T], arguments: tuple) -> T:
    with _ONE_AT_A_TIME:
        return work(*arguments)


def on_workers(address: str, work: Callable[..., T], jobs: Mapping[K, tuple]) -> Iterator[tuple[K, T | BaseException]]:
    """The result of `work` on each job's arguments, or its error, as each finishes. A lost job is run again."""
    if not jobs:
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Run: pip install 'worldprobe[cluster]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that it printed, such as tcp://HOST:8786."
        ) from error
    with client:
        keys: dict[Any, K] = {client.submit(_alone, work, job, pure=False): key for key, job in jobs.items()}
        for future in _as_they_finish(list(keys), client, _WorkerWatch(client, address)):
            try:
                outcome = future.result()
            except Exception as error:  # It is the job's own, or says that the job's workers kept dying.
                outcome = error
            yield keys.pop(future), outcome
            future.release()


def _as_they_finish(futures: list[Any], client: Any, watch: "_WorkerWatch") -> Iterator[Any]:
    from distributed import as_completed

    unfinished = as_completed(futures, loop=client.loop)
    while not unfinished.is_empty():
        watch.look(unfinished.count())
        if unfinished.has_ready():
            yield next(unfinished)
        else:
            time.sleep(0.05)


class _WorkerWatch:
    """Reports that there are no workers, and warns once of each setting of theirs that will hurt."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._seen: set[str] = set()
        self._warned: set[str] = set()
        self._next_look = 0.0
        self._next_reminder = 0.0

    def look(self, jobs_left: int) -> None:
        now = time.monotonic()
        if now < self._next_look or self._client.status != "running":
            return
        self._next_look = now + _LOOK_SECONDS
        try:
            threads = self._client.nthreads()
            if joined := [worker for worker in threads if worker not in self._seen]:
                self._check(joined, max(threads.values()))
        except OSError:  # The scheduler has gone. Dask then cancels the jobs, and each is reported with that cause.
            return
        if threads:
            self._next_reminder = 0.0
        elif now >= self._next_reminder:
            self._next_reminder = now + _REMIND_SECONDS
            log.warning(
                "%s Waiting for one to join, with %d of the jobs left. To start one, run: %s",
                "Every worker has gone." if self._seen else "The scheduler has no worker.",
                jobs_left,
                _WORKER_COMMAND.format(self._address),
            )

    def _check(self, joined: list[str], most_threads: int) -> None:
        log.info("Workers that have joined: %s", ", ".join(joined))
        self._seen.update(joined)
        if most_threads > 1:
            self._warn_once("A worker runs one job at a time, so others may idle.")
        shares = self._client.run(_default_memory_share, workers=joined, on_error="ignore").values()
        if share := min(filter(None, shares), default=None):
            self._warn_once(
                f"A worker has Dask's default limit of {share / 2**30:.1f} GiB, which is only its threads' share of "
                "the machine's memory. Dask kills it if a model that it holds needs more."
            )

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s Start each with: %s", problem, _WORKER_COMMAND.format(self._address))


def _default_memory_share(dask_worker: Any) -> int | None:
    """Runs on a worker, and returns its limit in bytes if that is Dask's default and less than the machine has."""
    from distributed.system import MEMORY_LIMIT
    from distributed.worker_memory import parse_memory_limit

    limit = dask_worker.memory_manager.memory_limit
    is_default = limit == parse_memory_limit("auto", dask_worker.state.nthreads, logger=log)
    return limit if is_default and limit < MEMORY_LIMIT else None


def is_still_wanted() -> bool:
    """Whether the job that a worker is running still has its client. Dask cannot stop a job, and only marks it."""
    from distributed import get_worker

    worker = get_worker()
    return worker.state.tasks[worker.get_current_task()].state != "cancelled"


def hand_back() -> NoReturn:
    """Ends the job that a worker is running, and has the scheduler give it out again."""
    from distributed import Reschedule

    raise Reschedule
