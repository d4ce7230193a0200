"""Makes large captures out of a real one, cheaply: by filling in byte templates and joining gzip members."""

import gzip
import json
import re
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np

Event = dict[str, Any]
# Each kernel with its start and end on every rank of a stage.
Timed = list[tuple[Event, list[np.ndarray]]]

TP, PP = 8, 4
MICROBATCHES = 4
_SLOT = re.compile(
    rb'("ts": |ProfilerStep#|"(?:correlation|External id|id|Sequence number|Ev Idx)": )(\d+)(?!, "name")'
)
_ID_STRIDE = 200_000
_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


def _packed(text: bytes) -> bytes:
    return gzip.compress(text, 1)


def _opening(header: Event, rank: int, groups: dict[str, list[int]]) -> bytes:
    config = [
        {"pg_name": name, "pg_desc": name.rstrip("0123456789"), "pg_size": len(ranks), "ranks": ranks}
        for name, ranks in groups.items()
    ]
    info = {"backend": "nccl", "rank": rank, "world_size": len(groups["0"]), "pg_config": config}
    return _packed(json.dumps(header | {"distributedInfo": info})[:-1].encode() + b', "traceEvents": [')


_CLOSING = _packed(b'{"name": "Record Window End", "ph": "i", "pid": "", "tid": "", "ts": 0}\n]}')


def _load(path: Path) -> tuple[bytes, Event, list[Event]]:
    text = gzip.decompress(path.read_bytes())
    header = json.loads(text)
    return text, header, header.pop("traceEvents")


def repeat_steps(source: Path, out: Path, ranks: int, bytes_per_rank: float) -> None:
    """Rank r holds the steps of real rank r % 8 over and over, with new times, ids and step numbers."""
    world = list(range(ranks))
    period_us = 0
    for path in sorted(source.glob("*.gz")):
        text, header, events = _load(path)
        real_rank, real_size = (header["distributedInfo"][key] for key in ("rank", "world_size"))
        steps = len({e["name"] for e in events if e["name"].startswith("ProfilerStep#")})
        # One period for all ranks keeps them in step.
        period_us = period_us or int(max(e["dur"] for e in events if e.get("cat") == "Trace")) + 1000
        if real_rank >= ranks:
            continue
        body = text[text.index(b"[", text.index(b'"traceEvents"')) + 1 : text.rindex(b"]")] + b","
        body = body.replace(str(list(range(real_size))).encode() + b'"', str(world).encode() + b'"')
        body = body.replace(b'"Group size": %d' % real_size, b'"Group size": %d' % ranks).replace(b"%", b"%%")
        slots = _SLOT.findall(body)
        values = np.array([int(value) for _, value in slots])
        strides = np.array(
            [{b'"ts": ': period_us, b"ProfilerStep#": steps}.get(k, _ID_STRIDE) for k, _ in slots]
        )
        template = _SLOT.sub(rb"\1%d", body)
        copies = range(max(1, round(bytes_per_rank / len(body))))
        members = [_packed(template % tuple((values + copy * strides).tolist())) for copy in copies]
        for rank in world[real_rank::real_size]:
            with (out / f"rank{rank}.json.gz").open("wb") as file:
                file.writelines([_opening(header, rank, {"0": world}), *members, _CLOSING])


def _lines(events: list[Event]) -> bytes:
    return "".join(f"  {json.dumps(event, indent=1)},\n" for event in events).encode()


def _comm(operation: str, group: str, size: int, elements: int = 1 << 22) -> Event:
    return {
        "Collective name": operation,
        "In msg nelems": elements,
        "Out msg nelems": elements,
        "dtype": "BFloat16",
        "Group size": size,
        "Process Group Name": f"{group}<{group}>",
        "Process Group Description": group,
        "Process Group Ranks": f"<{group} ranks>",
    }


class _Stage:
    """One pipeline stage's copy of the real steps: its host events, and its kernels in launch order."""

    def __init__(self, events: list[Event], stage: int, dp: int, steps_us: list[float]) -> None:
        events = [e | {"args": dict(e.get("args", {}))} for e in events]
        events = [
            e for e in events if e.get("cat") != "gpu_user_annotation" and "Synchronize" not in e["name"]
        ]
        marks = sorted((e for e in events if e["name"].startswith("ProfilerStep#")), key=lambda e: e["ts"])
        self.host = [e for e in events if e.get("cat") not in _DEVICE and e["ts"] >= marks[0]["ts"]]
        self.launches = {e["args"]["correlation"]: e for e in self.host if "correlation" in e["args"]}
        self.operators = {e["args"].get("External id"): e for e in self.host if e.get("cat") == "cpu_op"}
        kernels = [e for e in events if e.get("cat") in _DEVICE and e["args"]["correlation"] in self.launches]
        self.stream = max(kernels, key=lambda e: e["dur"] * ("nccl" not in e["name"]))["tid"]
        self.like = next(e for e in kernels if "nccl" in e["name"])
        for event in self.host + kernels:
            if "Collective name" in event["args"]:
                old = event["args"]
                event["args"] |= _comm(old["Collective name"], "dp", dp, old["In msg nelems"])
        starts = [mark["ts"] for mark in marks]
        for event in self.host:
            event["step"] = bisect_right(starts, event["ts"]) - 1
        # Per step: forward, backward with what follows it, and the last collective.
        self.steps = []
        for number, mark in enumerate(marks):
            mine = [k for k in kernels if self.launch(k)["step"] == number]
            mine.sort(key=lambda k: self.launch(k)["ts"])
            backward = [i for i, k in enumerate(mine) if self.launch(k)["tid"] != mark["tid"]]
            last = max(i for i in backward if self._is_matmul(mine[i])) + 1
            forward = self._with_collectives(mine[: backward[0]], stage - 1, stage + 1)
            back = self._with_collectives(mine[backward[0] : last], stage + 1, stage - 1)
            # As for the gradient norm, the whole job meets at the end of the step.
            everyone = _comm("allreduce", "world", TP * PP * dp, 1)
            closing = self._issue(
                mark | {"cat": "cpu_op", "dur": mark["dur"] - 0.1}, 0, everyone, self.stream
            )
            self.steps.append((forward, back + mine[last:], closing))
        for event in self.host:
            step = event.pop("step")
            event["ts"] = round(event["ts"] - starts[step] + starts[0] + sum(steps_us[:step]), 3)
        for mark, step_us in zip(marks, steps_us, strict=True):
            wait = {"cat": "cuda_runtime", "name": "cudaDeviceSynchronize", "args": {}}
            self.host.append(mark | wait | {"ts": mark["ts"] + mark["dur"]})
            mark["dur"] = step_us
        self.marks, self.syncs = marks, self.host[-len(marks) :]

    def launch(self, kernel: Event) -> Event:
        return self.launches[kernel["args"]["correlation"]]

    def _is_matmul(self, kernel: Event) -> bool:
        return self.operators.get(kernel["args"].get("External id"), {}).get("name") == "aten::mm"

    def _with_collectives(self, kernels: list[Event], source: int, target: int) -> list[Event]:
        """An all-reduce after every fourth matmul, and a receive and a send around each micro-batch."""
        last = {k["args"]["External id"]: index for index, k in enumerate(kernels) if self._is_matmul(k)}
        matmuls = sorted(last.values())
        added: dict[int, list[tuple[Event, int]]] = {index: [] for index in matmuls}
        for index in matmuls[::4]:
            added[index].append((_comm("allreduce", "tp", TP), self.stream))
        for batch, chunk in enumerate(np.array_split(matmuls, MICROBATCHES)):
            if 0 <= source < PP:
                added[chunk[0]].append((_comm("recv", "pp", PP) | {"Src Rank": source}, self.stream))
            if 0 <= target < PP:
                added[chunk[-1]].append((_comm("send", "pp", PP) | {"Dst Rank": target}, 100 + batch))
        result = []
        for index, kernel in enumerate(kernels):
            result.append(kernel)
            for place, (args, stream) in enumerate(added.get(index, [])):
                result.append(self._issue(self.operators[kernel["args"]["External id"]], place, args, stream))
        return result

    def _issue(self, after: Event, place: int, args: Event, stream: int) -> Event:
        number = 10**7 + len(self.host)
        ids = {"External id": number}
        at = {"ts": after["ts"] + after["dur"] + 0.01 + 0.05 * place, "dur": 0.04}
        call = after | at | {"cat": "cuda_runtime", "name": "cudaLaunchKernelExC", "dur": 0.02}
        call["args"] = ids | {"correlation": number}
        self.host += [after | at | {"name": "record_param_comms", "args": ids | args}, call]
        self.launches[number] = call
        name = "ncclDevKernel_" + ("SendRecv" if "<pp>" in str(args) else "AllReduce_Sum_bf16_RING_LL")
        return self.like | {"name": name, "tid": stream, "args": self.like["args"] | call["args"] | args}


def hybrid_job(source: Path, out: Path, dp: int, late_rank: int) -> None:
    """TP 8 x PP 4 x `dp` ranks run one real rank's kernels, each with 1% jitter; the late rank's take 30% longer.

    The real collectives become the data-parallel ones. The device times come from running the job's
    dependencies forward, so every wait is a consistent one.
    """
    _, header, events = _load(min(source.glob("*.gz")))
    ranks = np.arange(PP * dp * TP).reshape(PP, dp, TP)
    pace = np.where(ranks == late_rank, 1.3, 1.0)
    # Once with room to spare, to learn how long each step takes.
    steps_us = [1e6] * len({e["name"] for e in events if e["name"].startswith("ProfilerStep#")})
    for _ in range(2):
        stages = [_Stage(events, stage, dp, steps_us) for stage in range(PP)]
        timed, steps_us = _run(stages, pace)
    for s, stage in enumerate(stages):
        _write_stage(out, header, ranks, s, stage.host, timed[s])


def _run(stages: list[_Stage], pace: np.ndarray) -> tuple[list[Timed], list[float]]:
    rng = np.random.default_rng(0)
    transfer_us, steps_us = 40.0, []
    free_us = np.zeros(pace.shape)
    timed: list[Timed] = [[] for _ in stages]
    for step in range(len(stages[0].steps)):
        for half, order in enumerate((range(PP), reversed(range(PP)))):
            sends: list[list[np.ndarray]] = []
            for s in order:
                for kernel in stages[s].steps[step][half]:
                    launch, args = stages[s].launch(kernel), kernel["args"]
                    start = np.maximum(free_us[s], launch["ts"] + launch["dur"]) + 1
                    times = [start, start + kernel["dur"] * pace[s] * rng.normal(1, 0.01, start.shape)]
                    timed[s].append((kernel, times))
                    if args.get("Collective name") == "send":
                        sends.append(times)
                        continue
                    kernel["tid"] = args["stream"] = stages[s].stream
                    if args.get("Collective name") == "recv":
                        sent = sends.pop(0)
                        sent[1] = times[1] = np.maximum(start, sent[0]) + transfer_us
                    elif "Collective name" in args or "nccl" in kernel["name"]:
                        axis = int(args.get("Process Group Description") == "tp")
                        times[1] = np.broadcast_to(start.max(axis, keepdims=True) + transfer_us, start.shape)
                    free_us[s] = times[1]
        closings = [stage.steps[step][2] for stage in stages]
        start = np.maximum(free_us, stages[0].launch(closings[0])["ts"]) + 1
        free_us[:] = start.max() + transfer_us
        for s, kernel in enumerate(closings):
            timed[s].append((kernel, [start[s], free_us[s].copy()]))
        end_us = max(free_us.max(), stages[0].syncs[step]["ts"]) + 10
        steps_us.append(round(end_us + 10 - stages[0].marks[step]["ts"], 3))
        for stage in stages:
            stage.syncs[step]["dur"] = round(end_us - stage.syncs[step]["ts"], 3)
    return timed, steps_us


def _write_stage(
    out: Path, header: Event, ranks: np.ndarray, s: int, host: list[Event], timed: Timed
) -> None:
    common = _packed(_lines([e for e in host if "Collective name" not in e["args"]]))
    slotted = [
        k | {"ts": "<time>", "dur": "<time>", "args": k["args"] | {"stream": k["tid"]}} for k, _ in timed
    ]
    template = _lines(slotted + [e for e in host if "Collective name" in e["args"]])
    template = template.replace(b"%", b"%%").replace(b'"<time>"', b"%.3f")
    # torch shortens the ranks of a large group.
    template = template.replace(b"world<world>", b"0").replace(b'"world"', b'"default_pg"')
    template = template.replace(b"<world ranks>", b"[0, 1, 2, ..., %d]" % (ranks.size - 1))
    times_us = np.array([[start, end - start] for _, (start, end) in timed])
    for d, t in np.ndindex(ranks.shape[1:]):
        groups, text = {"0": list(range(ranks.size))}, template
        for role, members in (("tp", ranks[s, d]), ("pp", ranks[:, d, t]), ("dp", ranks[s, :, t])):
            groups[f"{role}{members[0]}"] = members.tolist()
            text = text.replace(f"<{role}>".encode(), b"%d" % members[0])
            text = text.replace(f"<{role} ranks>".encode(), str(members.tolist()).encode())
        own = _packed(text % tuple(times_us[:, :, d, t].ravel().tolist()))
        rank = int(ranks[s, d, t])
        (out / f"rank{rank}.json.gz").write_bytes(_opening(header, rank, groups) + common + own + _CLOSING)
