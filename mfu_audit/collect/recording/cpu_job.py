"""What only a job on CPUs needs: which group each gloo call belongs to, and a measured peak."""

import functools
import pickle
import platform
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mfu_audit.collect.identity import is_distributed
from mfu_audit.collect.patching import observe
from mfu_audit.collect.recording.facts import DTYPE_NAMES
from mfu_audit.collect.recording.labels import CAPTURING

SEND_OPS = ("c10d::send", "c10d::recv_")
MATMUL_OPS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_convolution")
TRACE_DTYPES = {
    "double": torch.float64,
    "float": torch.float32,
    "c10::BFloat16": torch.bfloat16,
    "c10::Half": torch.float16,
}
PEAK_SIZES = (128, 256, 512, 1024, 2048)
PEAK_BUDGET_S = 0.05  # for each size

_send_groups: list[str] = []


def note_sends() -> None:
    """Torch's flight recorder leaves out gloo's sends and receives."""
    _send_groups.clear()
    # From a process group written in Python, an observed method would be called back without end.
    groups = dist.distributed_c10d._world.pg_map if is_distributed() else {}
    if {type(group) for group in groups} == {getattr(dist, "ProcessGroup", None)}:
        _observe_sends()


@functools.cache
def _observe_sends() -> None:
    def note(group: Any, *_: Any, **__: Any) -> None:
        if torch._C._autograd._profiler_enabled():
            _send_groups.append(group.group_name)

    observe("torch.distributed:ProcessGroup.send", note, CAPTURING)
    observe("torch.distributed:ProcessGroup.recv", note, CAPTURING)


def gloo_collectives(since_ns: int, events: Sequence[Any]) -> list[dict[str, Any]] | None:
    dump = getattr(getattr(torch._C, "_distributed_c10d", None), "_dump_fr_trace", None)
    if dump is None:
        return None
    found = [
        {"time_ns": e["time_created_ns"], "group": e["process_group"][0], "seq": e["collective_seq_id"]}
        for e in pickle.loads(dump(includeStackTraces=False)).get("entries", [])
        if e["profiling_name"].startswith("gloo") and e["time_created_ns"] >= since_ns
    ]
    middles_ns = sorted(e.start_ns() + e.duration_ns() // 2 for e in events if e.name() in SEND_OPS)
    if len(middles_ns) == len(_send_groups):
        pairs = zip(middles_ns, _send_groups, strict=True)
        found += [{"time_ns": time_ns, "group": group, "seq": None} for time_ns, group in pairs]
    return sorted(found, key=lambda collective: collective["time_ns"])


def cpu_peak(events: Sequence[Any]) -> dict[str, Any]:
    """The best matmul rate of this process, in the dtype that the captured matmuls spent longest in."""
    time_ns: Counter[torch.dtype] = Counter()
    for event in events:
        if event.name() in MATMUL_OPS and (dtype := TRACE_DTYPES.get(next(iter(event.dtypes()), ""))):
            time_ns[dtype] += event.duration_ns()
    dtype = max(time_ns, key=time_ns.__getitem__, default=torch.float32)
    threads = torch.get_num_threads()
    tflops = _peak_tflops(dtype, threads)
    return {"name": _cpu_name(), "tflops": tflops, "dtype": DTYPE_NAMES[dtype], "threads": threads}


@functools.cache
def _peak_tflops(dtype: torch.dtype, threads: int) -> float:
    best = 0.0
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for size in PEAK_SIZES:
            if best and 2 * size**3 / best > PEAK_BUDGET_S:
                break
            # Constants, because random numbers would move the job's generator.
            a, b, out = (torch.ones(size, size, dtype=dtype, device="cpu") for _ in range(3))
            until_s = time.perf_counter() + PEAK_BUDGET_S
            while (start_s := time.perf_counter()) < until_s:
                torch.mm(a, b.T, out=out)  # the layout of a linear layer
                best = max(best, 2 * size**3 / (time.perf_counter() - start_s))
    return float(f"{best / 1e12:.4g}")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*:\s*(.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return match[1].strip() if match else platform.processor() or platform.machine()
