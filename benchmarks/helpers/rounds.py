"""Tunes many cases side by side, and then times them one at a time, with the GPU otherwise idle."""

import collections
import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax

from .results import Row

Prepare = Callable[[Any], Callable[[], Row]]  # Compiles and tunes a case, and returns its timing.

_ROUND_SECONDS = 150
_RELEASE_THRESHOLD = 4  # Of the driver's CUmemPool_attribute.
_prepared: dict[Hashable, Callable[[], Row]] = {}  # In a worker's process.


def _start() -> None:
    faulthandler.enable()
    # The processes share the GPU's memory, and this allocator gives back what it does not use.
    os.environ.update(
        XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )


def _prepare(prepare: Prepare, case: Hashable) -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    _prepared[case] = prepare(case)


@contextlib.contextmanager
def _keeping_memory() -> Iterator[None]:
    """Keeps freed memory, as JAX's usual allocator does. Mapping it again after each wait would add
    to wall times."""
    driver, pool = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def keep(size: int) -> None:
        amount = ctypes.byref(ctypes.c_uint64(size))
        if status := (
            driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0)
            or driver.cuMemPoolSetAttribute(pool, _RELEASE_THRESHOLD, amount)
            or driver.cuMemPoolTrimTo(pool, ctypes.c_size_t(0))
        ):
            raise RuntimeError(f"the driver refused a memory pool's threshold with error {status}")

    keep(2**63)
    try:
        yield
    finally:
        keep(0)


def _measure(case: Hashable) -> Row:
    with _keeping_memory():
        return {"case": case, "gpu": jax.devices()[0].device_kind} | _prepared.pop(case)()


class _Worker:
    """A process. If a case crashes it, another takes its place, and the rest are tuned again."""

    def __init__(self, waiting: collections.deque[Hashable]) -> None:
        self._waiting = waiting
        self._ready: list[Hashable] = []
        self._failed: list[Row] = []
        self._restart()

    def _restart(self) -> None:
        self._waiting.extend(self._ready)
        self._ready.clear()
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)

    def _fail(self, case: Hashable, error: Exception) -> None:
        self._failed.append({"case": case, "failure": f"{type(error).__name__}: {error}"})
        if isinstance(error, BrokenProcessPool):
            self._restart()

    def tune(self, prepare: Prepare) -> None:
        end = time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < end:
            try:
                case = self._waiting.popleft()
            except IndexError:
                return
            try:
                self.pool.submit(_prepare, prepare, case).result()
                self._ready.append(case)
                print(f"{case} is tuned", file=sys.stderr)
            except Exception as error:
                self._fail(case, error)

    def measure(self) -> Iterator[Row]:
        while self._ready:
            case = self._ready.pop()
            try:
                yield self.pool.submit(_measure, case).result()
            except Exception as error:
                self._fail(case, error)
        while self._failed:
            yield self._failed.pop()


def in_rounds(prepare: Prepare, cases: Iterable[Hashable], jobs: int) -> Iterator[Row]:
    """A row for each case, in any order. That of a case that failed has only its "failure"."""
    waiting = collections.deque(cases)
    workers = [_Worker(waiting) for _ in range(min(jobs, len(waiting)))]
    with ThreadPoolExecutor(jobs) as threads:
        while waiting:
            list(threads.map(lambda worker: worker.tune(prepare), workers))
            for worker in workers:
                yield from worker.measure()
    for worker in workers:
        worker.pool.shutdown()
