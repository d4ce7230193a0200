"""The CUDA clock, against a stand-in for a device that runs behind the host."""

import pytest

torch = pytest.importorskip("torch")

from mfu_audit.collect.watch.timing import CudaClock, StepTimer  # noqa: E402


class Device:
    """Work is queued up to `queued_ms`, and done up to `done_ms`. It has no way to synchronize."""

    def __init__(self):
        self.queued_ms, self.done_ms, self.stream, self.events = 0.0, -1.0, "training", 0


class Event:
    def __init__(self, device):
        self.device = device
        device.events += 1

    def record(self, stream):
        self.at_ms = self.device.queued_ms

    def query(self):
        return self.at_ms <= self.device.done_ms

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA refuses to time events that have not happened"
        return end.at_ms - self.at_ms


def test_steps_are_timed_on_the_device_and_written_once_it_gets_there(monkeypatch):
    device, written = Device(), []
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: device.stream)
    timer = StepTimer(CudaClock(0), 0, lambda *row: written.append(row))

    for step in range(1, 101):  # 70 ms of compute, a 30 ms wait, and a wait on a side stream
        device.stream = "side"
        with timer:
            device.queued_ms += 70
        device.stream = "training"
        with timer, timer:
            device.queued_ms += 30
        device.done_ms = device.queued_ms - 150
        timer.end_step(step, [])
        assert len(written) == max(0, step - 2)

    device.done_ms = device.queued_ms
    assert timer.write_finished()
    assert written == [(step, step * 100_000, 100_000, 70_000) for step in range(1, 101)]
    assert device.events < 15  # they are used again
