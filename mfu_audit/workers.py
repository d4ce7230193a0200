"""Runs one function over many captures: in this process, or in a pool of them."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from mfu_audit.errors import AuditError

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    executor: Executor | None = None
    count: int = 1

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """In order, and with only a few tasks under way, so that memory does not grow with their number."""
        if self.executor is None:
            yield from (function(*task) for task in tasks)
            return
        running: deque[Future[T]] = deque()
        for task in tasks:
            running.append(self.executor.submit(function, *task))
            if len(running) > 2 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def open_workers(jobs: int | None, scheduler: str | None, task_count: int) -> Iterator[Workers]:
    count = min(task_count, jobs or min(os.cpu_count() or 1, 16))
    if count <= 1:
        yield Workers()
        return
    # Forking needs no `if __name__ == "__main__"` in the user's script, and imports nothing again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(count, context, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        try:
            yield Workers(pool, count)
        except BrokenProcessPool as error:
            raise AuditError("a worker process was killed, most likely for memory; try --jobs 1") from error
