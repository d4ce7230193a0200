"""Turn a job of ByteDance-Seed/StragglerAnalysis into torch.profiler GPU traces, one for each worker.

The source holds one tensor-parallel rank of each (DP, PP) worker, so the converted job has DP x PP ranks:
rank = stage * DP + replica. Its steps are samples with made-up gaps between them; they are put end to end and
numbered from 1. Times within a step are kept. It has no shapes and no message sizes, so the traces have none.
"""

import gzip
import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

A100 = {
    "id": 0,
    "name": "NVIDIA A100-SXM4-80GB",
    "totalGlobalMem": 85174583296,
    "computeMajor": 8,
    "computeMinor": 0,
    "warpSize": 32,
    "numSms": 108,
}
GEMM = "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_64x3_tn"
ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>()"
PASSES = {"forward-compute": "F", "backward-compute": "B"}
# The direction of each transfer, and the stage at its other end.
TRANSFERS = {
    "forward-send": ("send", 1),
    "forward-recv": ("recv", -1),
    "backward-send": ("send", -1),
    "backward-recv": ("recv", 1),
}
# Group, collective name, kernel.
COLLECTIVES = {
    "params-all-gather": ("DATA_PARALLEL_GROUP", "_allgather_base", "AllGather_RING_LL"),
    "grads-reduce-scatter": ("DATA_PARALLEL_GROUP", "_reduce_scatter_base", "ReduceScatter_Sum_bf16_RING_LL"),
    "embedding-grads-all-reduce": ("EMBEDDING_GROUP", "allreduce", "AllReduce_Sum_bf16_RING_LL"),
    "layernorm-grads-all-reduce": ("TENSOR_MODEL_PARALLEL_GROUP", "allreduce", "AllReduce_Sum_bf16_RING_LL"),
    "optimizer-clip-main-grad": ("default_pg", "allreduce", "AllReduce_Sum_f32_RING_LL"),
}
PIPELINE = "PIPELINE_MODEL_PARALLEL_GROUP"
HOST = 1000
COMPUTE_STREAM = 7
CALL_NS = 5000  # the host's time for one launch
ORIGIN_NS = 10**9


@dataclass(frozen=True)
class Op:
    name: str
    step: int
    replica: int
    stage: int
    microbatch: int
    start_ns: int
    end_ns: int


def job_folder(name: str) -> Path:
    """The folder of "heavy-last-stage" or "one-slow-worker"; skips the test without it."""
    corpus = os.environ.get("MFU_AUDIT_CORPUS")
    if not corpus:
        pytest.skip("MFU_AUDIT_CORPUS is not set")
    return Path(corpus).parent / "pipeline-timelines" / name


def read_ops(folder: Path) -> list[Op]:
    """The job's operations in order of their start, without the empty `gc` marks."""
    events = json.loads(gzip.decompress((folder / "timeline.json.gz").read_bytes()))
    stages = {
        (event["pid"], event["tid"]): int(re.match(r"PP rank (\d+)", event["args"]["name"])[1])
        for event in events
        if event["name"] == "thread_name"
    }
    steps = defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event["dur"] > 0:
            steps[event["args"]["step"]].append(event)
    ops, clock_ns = [], ORIGIN_NS
    for step, (_, members) in enumerate(sorted(steps.items()), 1):
        members.sort(key=lambda event: event["ts"])
        # Leave the host time to launch the first kernel inside the step.
        shift_ns = clock_ns + 2 * CALL_NS - round(members[0]["ts"] * 1e3)
        for event in members:
            start_ns = round(event["ts"] * 1e3) + shift_ns
            end_ns = start_ns + round(event["dur"] * 1e3)
            stage = stages[event["pid"], event["tid"]]
            ops.append(Op(event["name"], step, event["pid"], stage, event["args"]["mb_id"], start_ns, end_ns))
            clock_ns = max(clock_ns, end_ns)
    return ops


def convert(folder: Path, out: Path, *, steps: int | None = None, waits_in_kernels: bool = False) -> None:
    """Write `out/rankN.pt.trace.json.gz` for each worker, with all steps or the first `steps`.

    The source starts a transfer only when all its members are there, so a wait shows as an idle device.
    With `waits_in_kernels`, a communication kernel starts when the worker's previous work ends, and holds
    the wait as NCCL's kernels do. Every end, and all compute, stays where it was.
    """
    ops = [op for op in read_ops(folder) if steps is None or op.step <= steps]
    replicas, stages = 1 + max(op.replica for op in ops), 1 + max(op.stage for op in ops)
    edges_ns = [ORIGIN_NS, *{op.step: op.end_ns for op in sorted(ops, key=lambda op: op.end_ns)}.values()]
    out.mkdir(parents=True, exist_ok=True)
    for rank in range(replicas * stages):
        own = [op for op in ops if op.stage * replicas + op.replica == rank]
        if waits_in_kernels:
            own = _start_early(own, edges_ns)
        trace = _trace(own, rank, replicas, stages, edges_ns)
        (out / f"rank{rank}.pt.trace.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), 1))


def _start_early(ops, edges_ns):
    moved, free_ns = [], 0
    for index, op in enumerate(ops):
        start_ns = op.start_ns
        if index and op.name in TRANSFERS and ops[index - 1].start_ns == start_ns:
            start_ns = moved[-1].start_ns  # the other half of a batched send and receive
        elif op.name in TRANSFERS or op.name in COLLECTIVES:
            start_ns = min(start_ns, max(free_ns, edges_ns[op.step - 1] + 2 * CALL_NS))
        moved.append(replace(op, start_ns=start_ns))
        free_ns = max(free_ns, op.end_ns)
    return moved


def _groups(rank, replicas, stages):
    """The rank's process groups by description. A group's name is the same on all its members."""
    stage, replica = divmod(rank, replicas)
    world = replicas * stages
    pipeline = list(range(replica, world, replicas))
    groups = {
        "default_pg": (0, list(range(world))),
        "DATA_PARALLEL_GROUP": (1 + stage, list(range(stage * replicas, (stage + 1) * replicas))),
        PIPELINE: (1 + stages + replica, pipeline),
        "EMBEDDING_GROUP": (1 + stages + replicas + replica, [pipeline[0], pipeline[-1]]),
        "TENSOR_MODEL_PARALLEL_GROUP": (1 + stages + 2 * replicas + rank, [rank]),
    }
    return {desc: (str(name), ranks) for desc, (name, ranks) in groups.items() if rank in ranks}


def _span(category, name, start_ns, end_ns, args, pid=HOST, tid=HOST):
    times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def _describe(op, rank, replicas, groups, sequence):
    """The op's host label, kernel name, stream and communication arguments."""
    if op.name in PASSES:
        return f"mfu_audit::stage {op.stage}{PASSES[op.name]}{op.microbatch}", GEMM, COMPUTE_STREAM, {}
    if op.name == "optimizer":
        return "Optimizer.step#AdamW.step", ADAM, COMPUTE_STREAM, {}
    if op.name in TRANSFERS:
        collective, offset = TRANSFERS[op.name]
        group, kernel, stream = PIPELINE, "SendRecv", 20 + list(TRANSFERS).index(op.name)
        peer = {"Dst Rank" if collective == "send" else "Src Rank": rank + offset * replicas}
    else:
        group, collective, kernel = COLLECTIVES[op.name]
        stream, peer = 30 + list(groups).index(group), {}
    name, ranks = groups[group]
    sequence[group] += 1
    args = {
        "Collective name": collective,
        "Group size": len(ranks),
        "Process Group Name": name,
        "Process Group Description": group,
        "Process Group Ranks": str(ranks),
        "Seq": sequence[group],
        **peer,
    }
    return "record_param_comms", f"ncclDevKernel_{kernel}(ncclDevKernelArgsStorage<4096ul>)", stream, args


def _trace(ops, rank, replicas, stages, edges_ns):
    groups, sequence = _groups(rank, replicas, stages), Counter()
    events = [
        _span("user_annotation", f"ProfilerStep#{step}", edges_ns[step - 1], edges_ns[step], {})
        for step in range(1, len(edges_ns))
    ]
    # One host thread launches everything, so launches of kernels that start together queue up.
    calls_ns = [op.start_ns - CALL_NS for op in ops]
    for index in reversed(range(len(ops) - 1)):
        calls_ns[index] = min(calls_ns[index], calls_ns[index + 1] - CALL_NS)
    for number, (op, call_ns) in enumerate(zip(ops, calls_ns, strict=True), 1):
        call_ns = max(call_ns, edges_ns[op.step - 1])
        label, kernel, stream, comm = _describe(op, rank, replicas, groups, sequence)
        external = {"External id": number}
        ids = {**external, "correlation": number}
        category = "cpu_op" if comm else "user_annotation"
        launch = ("cuda_driver", "cuLaunchKernelEx") if comm else ("cuda_runtime", "cudaLaunchKernel")
        kernel_args = {**ids, "device": 0, "context": 1, "stream": stream, **comm}
        flow = {"id": number, "cat": "ac2g", "name": "ac2g"}
        events += [
            _span(category, label, call_ns + 500, call_ns + 4500, {**external, **comm}),
            _span(*launch, call_ns + 1000, call_ns + 4000, ids),
            {"ph": "s", **flow, "pid": HOST, "tid": HOST, "ts": (call_ns + 1000) / 1e3},
            _span("kernel", kernel, op.start_ns, op.end_ns, kernel_args, pid=0, tid=stream),
            {"ph": "f", **flow, "pid": 0, "tid": stream, "ts": op.start_ns / 1e3, "bp": "e"},
        ]
    config = [
        {
            "pg_name": name,
            "pg_desc": desc,
            "backend_config": "cuda:nccl",
            "pg_size": len(ranks),
            "ranks": ranks,
        }
        for desc, (name, ranks) in groups.items()
    ]
    return {
        "schemaVersion": 1,
        "deviceProperties": [A100],
        "distributedInfo": {
            "backend": "nccl",
            "rank": rank,
            "world_size": replicas * stages,
            "pg_count": len(config),
            "pg_config": config,
        },
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": 0,
        "traceEvents": events,
    }
