"""Notes which convolutions a launched process compiles, and reports on them when it ends."""

import atexit
import contextlib
import os
import sys
from pathlib import Path

from jax.extend.core import Jaxpr

from .._api.explain import explain_sites
from .._api.explain.names import paths_of_arguments
from .._api.explain.sites import Site, find_sites
from .._passes import hook
from .._runtime.library import default_device


class Watcher:
    def __init__(self, notes: Path, reports: bool, is_worker: bool) -> None:
        self._notes, self._reports, self._is_worker = notes, reports, is_worker
        self._sites: list[Site] = []
        self._programs = 0

    def start(self) -> None:
        hook.observers.append(self._see)
        os.register_at_fork(after_in_child=self._become_a_worker)

    def _become_a_worker(self) -> None:
        self._is_worker, self._programs, self._sites = True, 0, []

    def _see(self, jaxpr: Jaxpr, is_for_cuda: bool) -> None:
        # A note is a file, as a worker may be killed at any time. It may also outlive the folder.
        with contextlib.suppress(FileNotFoundError):
            (self._notes / ("cuda" if is_for_cuda else "elsewhere")).touch()
        if self._reports:
            self._sites += find_sites(jaxpr, paths_of_arguments(jaxpr))
            self._programs += 1
            # Once, and so as to run before JAX's own handler has shut the backends down.
            atexit.unregister(self._report)
            atexit.register(self._report)

    def _report(self) -> None:
        if not self._programs:
            return
        who = f"worker {os.getpid()}" if self._is_worker else "the script"
        programs = f"{self._programs} programs" if self._programs > 1 else "one program"
        report = explain_sites(self._sites, default_device(), may_tune=False)
        print(f"\njax_cudnn_conv: {who} compiled {programs} with convolutions.", file=sys.stderr)
        print(report, file=sys.stderr)
