"""Runs the measurements on this rank and gathers every rank's."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mfu_audit.collect.doctor.links import TIMEOUT, measure_links
from mfu_audit.collect.doctor.matmul import measure_matmul
from mfu_audit.collect.doctor.nvml import Nvml

Reading = dict[str, Any]


@contextmanager
def checkup(seconds: float) -> Iterator[tuple[int, list[Reading]]]:
    """Gives this rank and all readings. All leave together, or torchrun would cut the report short."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield 0, [_measure_device(0, _device(), seconds)]
        return
    # Readings travel over gloo, so that a rank with a broken GPU can still say so.
    dist.init_process_group("gloo", timeout=TIMEOUT)
    try:
        device = _device()
        dist.barrier()
        reading = _measure_device(dist.get_rank(), device, seconds)
        readings = _gather(reading)
        if not any("error" in other for other in readings) and len({r["on_gpu"] for r in readings}) == 1:
            readings = _gather(reading | measure_links(device, [other["host"] for other in readings]))
        yield dist.get_rank(), readings
        dist.barrier()
    finally:
        dist.destroy_process_group()


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def _measure_device(rank: int, device: torch.device, seconds: float) -> Reading:
    on_gpu = device.type == "cuda"
    reading: Reading = {"rank": rank, "host": socket.gethostname(), "device": device.type, "on_gpu": on_gpu}
    nvml = None

    def note_throttling() -> None:
        if nvml and (reasons := nvml.throttling()) is not None:
            reading["throttling"] = sorted({*reading.get("throttling", ()), *reasons})

    try:
        if on_gpu:
            torch.cuda.set_device(device)
            properties = torch.cuda.get_device_properties(device)
            reading["device"] = properties.name
            nvml = Nvml.open(f"GPU-{getattr(properties, 'uuid', '')}")
        reading |= measure_matmul(device, seconds, note_throttling)
    except RuntimeError as error:
        reading["error"] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return reading | (nvml.memory_health() if nvml else {})


def _gather(reading: Reading) -> list[Reading]:
    readings: list[Reading] = [{}] * dist.get_world_size()
    dist.all_gather_object(readings, reading)
    return readings
