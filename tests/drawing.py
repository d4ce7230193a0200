"""Draws a trace by hand, in the format that torch.profiler writes. All times are in ms."""

import gzip
import json
from itertools import count

import mfu_audit

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "totalGlobalMem": 85 * 10**9, "warpSize": 32}
MAIN, AUTOGRAD = 100, 101
COMPUTE, NCCL = 7, 20
BF16 = "c10::BFloat16"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"
GEMM = "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
# How long the host spends in an operator and in its launch call, unless told otherwise.
OP_MS, LAUNCH_MS = 0.004, 0.002


def shapes(*dims, dtype=BF16, values=None):
    args = {"Input Dims": list(dims), "Input type": [dtype if dim else "" for dim in dims]}
    return args if values is None else args | {"Concrete Inputs": values}


class Drawing:
    def __init__(self, rank=None, world_size=1, device=H100, clock_ms=1e6):
        self.rank, self.world_size, self.device, self.clock_ms = rank, world_size, device, clock_ms
        self.events, self.header = [], {}
        self.ids = count(1)

    def event(self, category, name, start, end, *, pid=1000, tid=MAIN, args=None):
        times = {"ts": round((self.clock_ms + start) * 1000, 3), "dur": round((end - start) * 1000, 3)}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args or {}}
        )
        return self

    def step(self, number, start, end):
        return self.label(f"ProfilerStep#{number}", start, end)

    def label(self, name, start, end, **where):
        return self.event("user_annotation", name, start, end, **where)

    def op(self, name, start, end, **where):
        return self.event("cpu_op", name, start, end, **where)

    def call(self, name, start, end, tid=MAIN, correlation=None):
        args = {"correlation": correlation or next(self.ids)}
        return self.event("cuda_runtime", name, start, end, tid=tid, args=args)

    def kernel(self, start, end, name=ELEMENTWISE, *, at=None, op="aten::add", op_args=None, **options):
        """A kernel with its operator and launch. The host is in the operator from `at`, or just before."""
        at = start - OP_MS if at is None else at
        tid, stream = options.get("tid", MAIN), options.get("stream", COMPUTE)
        correlation = next(self.ids)
        if op:
            self.op(op, at, at + OP_MS, tid=tid, args=op_args)
        launch_end = at + 0.001 + options.get("launch_ms", LAUNCH_MS)
        self.call(options.get("call", "cudaLaunchKernel"), at + 0.001, launch_end, tid, correlation)
        args = {"correlation": correlation, "device": 0, "stream": stream, **options.get("args", {})}
        return self.event(options.get("category", "kernel"), name, start, end, pid=0, tid=stream, args=args)

    def matmul(self, start, end, m=4096, n=4096, k=4096, dtype=BF16, name=GEMM, **options):
        return self.kernel(
            start, end, name, op="aten::mm", op_args=shapes([m, k], [k, n], dtype=dtype), **options
        )

    def collective(self, start, end, operation="allreduce", elements=1 << 20, ranks=None, **options):
        """`extra` adds metadata such as "Seq" or "Dst Rank"."""
        ranks = list(range(self.world_size)) if ranks is None else ranks
        metadata = {
            "Collective name": operation,
            "In msg nelems": elements,
            "Out msg nelems": elements,
            "dtype": "BFloat16",
            "Group size": len(ranks),
            "Process Group Name": options.pop("group", "0"),
            "Process Group Description": options.pop("description", "default_pg"),
            "Process Group Ranks": str(ranks),
            **options.pop("extra", {}),
        }
        is_p2p = operation in ("send", "recv")
        name = options.pop("name", "ncclDevKernel_SendRecv" if is_p2p else "ncclDevKernel_Generic")
        options.setdefault("stream", NCCL)
        return self.kernel(
            start, end, name, op="record_param_comms", op_args=metadata, args=metadata, **options
        )

    def document(self):
        document = {"schemaVersion": 1, "deviceProperties": [self.device] if self.device else []}
        if self.rank is not None:
            backend = "nccl" if self.device else "gloo"
            document["distributedInfo"] = {
                "backend": backend,
                "rank": self.rank,
                "world_size": self.world_size,
            }
        return document | self.header | {"traceEvents": self.events}

    def save(self, path):
        text = json.dumps(self.document()).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
        return path


def save_all(folder, *drawings):
    for index, drawing in enumerate(drawings):
        drawing.save(folder / f"rank{index if drawing.rank is None else drawing.rank}.trace.json")
    return folder


def report_of(folder, *drawings, **options):
    """The JSON report of these ranks."""
    return mfu_audit.analyze(save_all(folder, *drawings), jobs=1, **options).to_dict()


def detail_ms(report, cause, detail):
    return sum(row["ms"] for row in report["details"] if (row["cause"], row["detail"]) == (cause, detail))


def note_codes(report):
    return {note["code"] for note in report["notes"]}
