"""What a rank knows of its job at its first step: settings, and how far training had come before."""

import contextlib
import os
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from mfu_audit.collect.watch.gradients import start_copy_to_host

_CUDA_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO", "NCCL_PROTO")


def determinism_settings(cuda_device: int | None) -> dict[str, Any]:
    """What must be the same in two runs for their gradients to be."""
    settings: dict[str, Any] = {
        "torch": str(torch.__version__),
        "device": "cpu" if cuda_device is None else torch.cuda.get_device_name(cuda_device),
        "seed": str(torch.initial_seed()),  # 64 bits, which many JSON readers would round
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    with contextlib.suppress(RuntimeError):  # refused when a job mixes the old and new switches
        settings["float32_matmul_precision"] = torch.get_float32_matmul_precision()
    if cuda_device is None:
        settings |= {"threads": torch.get_num_threads(), "cpu": torch.backends.cpu.get_cpu_capability()}
    else:
        settings["cudnn_benchmark"] = torch.backends.cudnn.benchmark
        settings["cudnn_deterministic"] = torch.backends.cudnn.deterministic
        settings |= {name: os.environ.get(name) for name in _CUDA_VARIABLES}
    return settings


def local_rank(rank: int) -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or rank)


def collective_timeout_s(cuda_device: int | None) -> float | None:
    with contextlib.suppress(Exception):  # no process group, or a backend that does not tell
        world: Any = dist.group.WORLD
        backend = world._get_backend(torch.device("cpu" if cuda_device is None else "cuda"))
        return float(backend.options._timeout.total_seconds())
    return None


def start_reading_step_count(optimizers: Iterable[Any]) -> Callable[[], int | None]:
    """The steps that the optimizers say they have taken. Fused ones keep that on the device."""
    readers = []
    for optimizer in optimizers:
        holders = [*optimizer.param_groups, *islice(optimizer.state.values(), 8)]
        counts = [holder["step"] for holder in holders if isinstance(holder, dict) and "step" in holder]
        if counts:
            tensors = [torch.as_tensor(getattr(count, "_local_tensor", count)).max() for count in counts]
            readers.append(start_copy_to_host(tensors, torch.int64))

    def read() -> int | None:
        counts = [max(reader()) for reader in readers]
        # One of two optimizers may be a step behind. Any further apart, and neither counts the job's steps.
        return max(counts) if counts and max(counts) - min(counts) <= 1 else None

    return read
