"""One run of torch.profiler. Two profilers at once crash the process, so ours always gives way."""

import contextlib
import functools
import gc
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mfu_audit.collect.exits import termination_deferred
from mfu_audit.collect.identity import cuda_device
from mfu_audit.collect.patching import observe
from mfu_audit.collect.recording import cpu_job, facts, labels, transformer_engine
from mfu_audit.collect.recording.timing import cuda_event
from mfu_audit.collect.safety import harmless

DEVICE_PATIENCE_S = 10

# The class of each of torch's profilers, and the method that first touches the shared state.
PROFILERS = {
    "torch.autograd.profiler:profile": "_prepare_trace",
    "torch.autograd.profiler:emit_nvtx": "__enter__",
    "torch.autograd.profiler:emit_itt": "__enter__",
    "torch.autograd.profiler_legacy:profile": "__enter__",
}

_live_profilers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_running: "Capture | None" = None


@functools.cache
def prepare() -> None:
    """Put every observer in place, once. They stay: swapping functions would make torch.compile recompile."""
    for profiler, start in PROFILERS.items():
        observe(f"{profiler}.{start}", _profiler_starts)
        observe(f"{profiler}.__exit__", _profiler_stops)
    for method in ("start", "step"):
        observe(f"torch.profiler.profiler:profile.{method}", lambda _: _unrecorded() if _running else None)
    labels.install()
    transformer_engine.install()
    facts.install()
    os.register_at_fork(after_in_child=_stop_in_fork)


def find_earlier_profilers() -> None:
    """A profiler that is warming up shows in no flag of torch's."""
    for thing in gc.get_objects():
        is_profiler = type(thing) is torch.autograd.profiler.profile
        if is_profiler and getattr(thing, "entered", False) and thing.kineto_results is None:
            _live_profilers.add(thing)


def _profiler_starts(profiler: Any, *_: Any, **__: Any) -> None:
    if getattr(profiler, "enabled", True):
        _live_profilers.add(profiler)
        if _running:
            torch._C._autograd._enable_record_function(True)
            _running.was_displaced = True
            _running.stop()


@contextlib.contextmanager
def _profiler_stops(profiler: Any, *_: Any, **__: Any) -> Iterator[None]:
    yield
    _live_profilers.discard(profiler)


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """The job's profiler marks its own steps even while it is idle. Keep those marks out of our trace."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def _stop_in_fork() -> None:
    """A loader worker forked during a capture would go on recording for as long as it lives."""
    global _running
    if _running:
        _running = None
        labels.switch_off()
        torch._C._autograd._enable_record_function(False)


class Capture:
    def __init__(self) -> None:
        global _running
        self.steps: list[int] = []
        self.facts: dict[str, Any] = {}
        self.overflowed = False
        self.was_displaced = bool(_live_profilers) or torch._C._autograd._profiler_enabled()
        self._mark: tuple[int, Any] | None = None
        if self.was_displaced:
            return
        self._device = cuda_device()
        self.facts = facts.at_start(self._device)  # now, since a failing job tears its groups down
        activities = torch._C._autograd._supported_activities()
        if self._device is None:
            activities.discard(torch.profiler.ProfilerActivity.CUDA)
        self._is_cpu_job = activities == {torch.profiler.ProfilerActivity.CPU}
        if self._is_cpu_job:
            cpu_job.note_sends()
        self._profiler = torch.profiler.profile(
            activities=activities,
            record_shapes=True,
            experimental_config=torch._C._profiler._ExperimentalConfig(enable_cuda_sync_events=True),
        )
        self._started_ns = time.time_ns()
        with self._on_device():
            self._profiler.start()
        _running = self
        labels.switch_on()

    def begin_step(self, step: int) -> None:
        if _running is self:
            label: Any = torch.profiler.record_function(f"ProfilerStep#{step}")
            self._mark = step, label
            label.__enter__()

    def end_step(self, is_whole: bool) -> None:
        if self._mark:
            (step, label), self._mark = self._mark, None
            label.__exit__(None, None, None)
            if is_whole:
                self.steps.append(step)

    def stop(self, is_job_ending: bool = False) -> None:
        """Afterwards, `steps` lists the steps that can be exported."""
        global _running
        if _running is not self:
            return
        _running = None
        labels.switch_off()
        self.end_step(is_whole=False)
        steps, self.steps = self.steps, []
        if not torch._C._autograd._profiler_enabled():  # the job has switched it off
            self.was_displaced = True
            return
        if is_job_ending and not self._device_drains():
            return
        with self._on_device():
            if self._device is not None:
                torch.cuda.synchronize()  # before SIGTERM is put off: this may wait for a dead peer
                self.overflowed = getattr(torch.autograd, "_is_kineto_stopped", bool)()
            with termination_deferred():
                self._profiler.stop()
        self.steps = steps

    def export(self, path: Path) -> None:
        """Write the trace, and complete `facts`."""
        self._profiler.export_chrome_trace(str(path))
        can_tell = self._device is None or hasattr(torch.autograd, "_is_kineto_stopped")
        self.facts |= facts.seen() | {"buffer_overflow": self.overflowed if can_tell else None}
        events = self._profiler.profiler.kineto_results.events() if self._is_cpu_job else []  # type: ignore[union-attr]
        with harmless("list gloo's collectives"):
            self.facts["collectives"] = cpu_job.gloo_collectives(self._started_ns, events)
        if self._is_cpu_job:
            with harmless("measure the CPU's peak"):
                self.facts["cpu_peak"] = cpu_job.cpu_peak(events)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._device is None else torch.cuda.device(self._device)

    def _device_drains(self) -> bool:
        """Stopping syncs the device, which would hang a failing job on a collective that never ends."""
        if self._device is None:
            return True
        event, deadline_s = cuda_event(self._device), time.monotonic() + DEVICE_PATIENCE_S
        while not event.query() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        return bool(event.query())
