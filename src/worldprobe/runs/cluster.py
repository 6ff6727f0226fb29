"""Handing work to a Dask cluster, which does all the scheduling."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from worldprobe.errors import InputError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

log = logging.getLogger("worldprobe")

_CONNECT_SECONDS = 15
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
        from distributed import Client, as_completed
    except ImportError:
        raise InputError("A scheduler needs Dask. Run: pip install 'worldprobe[cluster]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that it printed, such as tcp://HOST:8786."
        ) from error
    with client:
        threads = client.nthreads().values()
        if not threads:
            log.info("Waiting for workers to join %s", address)
        elif max(threads) > 1:
            log.warning("A worker runs one job at a time, so others may idle. Start each with --nthreads 1.")
        keys: dict[Any, K] = {client.submit(_alone, work, job, pure=False): key for key, job in jobs.items()}
        for future in as_completed(list(keys), loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # It is the job's own, or says that the job's workers kept dying.
                outcome = error
            yield keys.pop(future), outcome
            future.release()
