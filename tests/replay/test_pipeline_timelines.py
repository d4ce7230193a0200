import gzip
import json
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import mean, median

import pytest

from mfu_audit.replay.schedules import simulate
from tests.replay.pipeline_timelines import TRANSFERS, convert, job_folder, read_ops


def simulated_slowdown(ops):
    """The slowest replica's pipeline against one in which every stage takes the job's mean time."""
    durations_ns = defaultdict(list)
    for op in ops:
        durations_ns[op.name, op.replica, op.stage].append(op.end_ns - op.start_ns)
    stages, replicas = {op.stage for op in ops}, {op.replica for op in ops}
    forward, backward = (
        [[mean(durations_ns[name, replica, stage]) for stage in sorted(stages)] for replica in replicas]
        for name in ("forward-compute", "backward-compute")
    )
    options = {
        "microbatches": 1 + max(op.microbatch for op in ops),
        "latency": median(op.end_ns - op.start_ns for op in ops if op.name in TRANSFERS),
    }
    real = max(
        simulate("1f1b", forward=f, backward=b, **options).makespan
        for f, b in zip(forward, backward, strict=True)
    )
    f, b = ([mean(map(mean, times))] * len(stages) for times in (forward, backward))
    return real / simulate("1f1b", forward=f, backward=b, **options).makespan


@pytest.mark.parametrize(("job", "published"), [("heavy-last-stage", 1.179), ("one-slow-worker", 1.973)])
def test_the_simulator_gives_the_authors_slowdown(job, published):
    assert simulated_slowdown(read_ops(job_folder(job))) == pytest.approx(published, rel=0.05)


@pytest.mark.parametrize("waits_in_kernels", [False, True])
@pytest.mark.parametrize(("job", "ranks"), [("heavy-last-stage", 8), ("one-slow-worker", 16)])
def test_converted_traces_are_consistent(tmp_path, job, ranks, waits_in_kernels):
    folder = job_folder(job)
    convert(folder, tmp_path, steps=2, waits_in_kernels=waits_in_kernels)
    recorded_s = json.loads(gzip.decompress((folder / "result.json.gz").read_bytes()))["step_t_base"]
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in tmp_path.iterdir()]
    assert sorted(trace["distributedInfo"]["rank"] for trace in traces) == list(range(ranks))

    sent, received, members = Counter(), Counter(), defaultdict(list)
    for trace in traces:
        rank = trace["distributedInfo"]["rank"]
        spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
        marks_s = [event["dur"] / 1e6 for event in spans if event["name"].startswith("ProfilerStep#")]
        # The authors' step begins a little before its first recorded operation.
        assert marks_s == pytest.approx(list(recorded_s.values())[:2], rel=1e-4)
        launches = [event for event in spans if event["cat"].startswith("cuda_")]
        assert all(a["ts"] + a["dur"] < b["ts"] for a, b in pairwise(launches))
        for launch, kernel in zip(launches, (e for e in spans if e["cat"] == "kernel"), strict=True):
            assert 0 < kernel["ts"] - launch["ts"] < 50
            args = kernel["args"]
            if "Dst Rank" in args:
                sent[rank, args["Dst Rank"]] += 1
            elif "Src Rank" in args:
                received[args["Src Rank"], rank] += 1
            elif "Seq" in args:
                members[args["Process Group Name"], args["Process Group Ranks"], args["Seq"]].append(rank)
    assert sent and sent == received
    assert members and all(str(sorted(seen)) == group for (_, group, _), seen in members.items())
