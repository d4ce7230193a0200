"""Seeded random timelines: time is conserved, and neither clocks nor the order of events matter."""

import random

import numpy as np
import pytest

import mfu_audit
from tests.drawing import AUTOGRAD, GEMM, H100, MAIN, Drawing, report_of, save_all, shapes
from tests.ledger.checks import assert_conserved, ledger_part

STEP_MS = 20
LABELS = (
    "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
    "Optimizer.step#AdamW.step",
    "mfu_audit::gc",
    "mfu_audit::recompute",
    "mfu_audit::wait",
    "autograd::engine::evaluate_function: MmBackward0",
    "CheckpointFunctionBackward",
    "CompiledFunctionBackward",
    "forward",
)
CALLS = ("cudaStreamSynchronize", "cudaMalloc", "cudaFree", "cudaLaunchKernel", "cudaStreamWaitEvent")
COPIES = (
    "Memcpy HtoD (Pageable -> Device)",
    "Memcpy DtoH (Device -> Pinned)",
    "Memcpy DtoD (Device -> Device)",
)


def span(rng, step):
    """On a coarse grid, so that edges often coincide. One in five takes no time."""
    start = STEP_MS * step + rng.randrange(2 * STEP_MS) / 2
    return start, start + rng.choice([0, 0.5, 1, 3, 9])


def draw_gpu_event(rng, drawing, start, end):
    where = {"stream": rng.choice([7, 7, 8]), "tid": rng.choice([MAIN, AUTOGRAD])}
    # One thread cannot enter two operators in the same nanosecond.
    where["at"] = start - rng.choice([-0.002, 0.004, 0.5, 6]) - len(drawing.events) * 1e-6
    match rng.randrange(7):
        case 0 | 1:
            drawing.matmul(start, end, k=rng.choice([0, 64, 4096, 10**6]), **where)
        case 2:
            drawing.kernel(start, end, **where)
        case 3:
            drawing.kernel(
                start, end, rng.choice([GEMM, "mystery", "ncclDevKernel_SendRecv"]), op=None, **where
            )
        case 4:
            drawing.kernel(
                start, end, rng.choice(COPIES), category="gpu_memcpy", call="cudaMemcpyAsync", **where
            )
        case 5:
            drawing.call(rng.choice(CALLS), start, end)
        case 6:
            drawing.event(
                "kernel", GEMM, start, end, pid=0, tid=7, args=rng.choice([{}, {"correlation": 900}])
            )


def draw_cpu_event(rng, drawing, start, end):
    name = rng.choice(["aten::mm", "aten::mm", "aten::linear", "aten::add", "aten::softmax", "aten::bmm"])
    args = shapes([64, 64], [64, 64], dtype="float") | rng.choice([{}, {"Sequence number": 1}])
    drawing.op(name, start, end, tid=rng.choice([MAIN, MAIN, AUTOGRAD]), args=args)


def draw_exchange(rng, drawing, operation, start, end):
    is_p2p = operation != "allreduce"
    operation = ("send", "recv")[drawing.rank % 2] if is_p2p else operation
    peer = (drawing.rank + 1) % drawing.world_size
    if drawing.device:
        drawing.collective(start, end, operation, extra={"Dst Rank": peer, "Src Rank": peer})
    else:
        args = shapes([256], dtype="float", values=["", "", str(peer)])
        drawing.op(f"c10d::{operation}{'_' * (operation != 'send')}", start - 0.01, start, args=args)
        drawing.label(
            f"gloo:{operation}", start, end, tid=MAIN if is_p2p else rng.choice([200, 201]), args=args
        )


def random_job(seed):
    rng = random.Random(seed)
    world_size, steps, is_gpu, has_marks = rng.randint(1, 3), rng.randint(1, 3), seed % 2, rng.random() < 0.8
    exchanges = [rng.choice(["allreduce", "allreduce", "p2p"]) for _ in range(rng.randrange(4))]
    drawings = [Drawing(rank, world_size, H100 if is_gpu else None) for rank in range(world_size)]
    for drawing in drawings:
        drawing.op("aten::empty", 0, 0.25)
        for step in range(steps):
            if has_marks:
                drawing.step(step, STEP_MS * step, STEP_MS * (step + 1) - rng.choice([0, 0.5]))
            for _ in range(rng.choice([0, 1, 5, 25])):
                (draw_gpu_event if is_gpu else draw_cpu_event)(rng, drawing, *span(rng, step))
            for _ in range(rng.randrange(4)):
                label = rng.choice(LABELS if has_marks else LABELS[2:])
                drawing.label(label, *span(rng, step), tid=rng.choice([MAIN, AUTOGRAD]))
            for operation in exchanges:
                if rng.random() < 0.9:
                    draw_exchange(rng, drawing, operation, *span(rng, step))
    options = rng.choice([{}, {"peak_tflops": 0.01}, {"model_flops": 1e12, "peak_tflops": 500}])
    return drawings, options


@pytest.mark.parametrize("seed", range(80))
def test_time_is_conserved(tmp_path, seed):
    drawings, options = random_job(seed)
    assert_conserved(mfu_audit.analyze(save_all(tmp_path, *drawings), jobs=1, **options))


@pytest.mark.parametrize("seed", range(100, 130))
def test_clocks_and_order_change_nothing(tmp_path, seed):
    drawings, options = random_job(seed)
    expected = report_of(tmp_path / "plain", *drawings, **options)
    rng = random.Random(seed)
    for drawing in drawings:
        shift_us = rng.choice([0, 5000, -250_000, 3_600_000_000])
        drawing.header["baseTimeNanoseconds"] = rng.randrange(10**18)
        drawing.events = [event | {"ts": event["ts"] + shift_us} for event in drawing.events]
        rng.shuffle(drawing.events)
    assert ledger_part(report_of(tmp_path / "moved", *drawings, **options)) == ledger_part(expected)


@pytest.mark.parametrize("seed", range(15))
def test_precedence_agrees_with_counting_milliseconds(tmp_path, seed):
    """Each ms of two ranks is given its cause by the precedence table, one at a time."""
    rng = random.Random(seed)
    idle, copy, wait, transfer, compute = range(5)
    grid = np.full((2, 60), idle)
    ends_ms = [15, 30, 45, 60]
    durations_ms = [[rng.randint(1, 14) for _ in ends_ms] for _ in range(2)]
    drawings = [Drawing(rank, 2).step(1, -1, 60) for rank in range(2)]
    for drawing, cells in zip(drawings, grid, strict=True):
        for end, *both in zip(ends_ms, *durations_ms, strict=True):
            drawing.collective(end - both[drawing.rank], end)
            cells[end - both[drawing.rank] : end] = wait
            cells[end - min(both) : end] = transfer
        for stream in range(8):
            start, length = rng.randrange(55), rng.randint(0, 5)
            is_copy = stream > 4
            what = {"name": COPIES[1], "category": "gpu_memcpy"} if is_copy else {}
            drawing.kernel(start, start + length, at=start - 0.01 * (stream + 1), stream=stream, **what)
            cells[start : start + length] = cells[start : start + length].clip(copy if is_copy else compute)
    for row, cells in zip(report_of(tmp_path, *drawings)["ranks"], grid, strict=True):
        count = np.bincount(cells, minlength=5)
        causes = ("host_overhead", "straggler_wait", "exposed_communication", "compute_efficiency")
        assert [row["ledger_ms"][cause] for cause in causes] == [1 + count[idle] + count[copy], *count[wait:]]
