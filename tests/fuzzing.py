"""Seeded mutations of traces, each run through the whole report under a cap on memory and CPU time.

    MFU_AUDIT_CORPUS=traces python -m tests.fuzzing --count 10000 [--first SEED] [--keep DIR]

A case passes with a report whose ledger adds up, or with an AuditError. A warning counts as a failure.
"""

import argparse
import gzip
import json
import math
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from mfu_audit.errors import AuditError
from mfu_audit.options import Options
from mfu_audit.pipeline import audit_traces
from mfu_audit.render.json_text import to_json
from mfu_audit.render.markdown import report_markdown
from mfu_audit.render.terminal import note_lines, report_lines
from mfu_audit.trace.side_file import SUFFIX
from tests.drawing import AUTOGRAD, Drawing, shapes

MEMORY_BYTES = 1 << 30
CPU_SECONDS = 10
# The sets that are cut down, chosen for their variety of formats and for being quick to load.
REAL_SETS = [
    "megatron-tp2",
    "megatron-tp8-forward",
    "torchrec-straggler-pair/after",
    "nanogpt-8rank",
    "cpu-gloo-1of300",
    "moe-forward-pair/after",
    "recsys-2of128",
    "mi250-generic-name",
    "mi300-checkpointing",
    "loader-pair-bare-list/after",
    "cuda-graph-micro",
    "vit-device-events-only",
]
SIDE_FILE = {
    "version": 1,
    "launch": "a",
    "launched_unix_s": 1.7e9,
    "host": "node0",
    "frameworks": ["torch"],
    "steps": [0, 1],
    "unprofiled_step_ms": [9.0, 9.5],
    "groups": [{"name": "0", "description": "default_pg", "ranks": [0, 1]}],
    "collectives": [{"time_ns": 1_000_005_000_000, "group": "0", "seq": 1}],
    "cpu_peak": {"tflops": 0.1, "name": "CPU", "dtype": "fp32", "threads": 1},
    "cpu_count": 8,
    "loader_cpu_share": 0.5,
    "ddp_bucket_mb": 25.0,
    "loaders": [{"num_workers": 0, "pin_memory": False}],
    "peak_memory_bytes": 10**9,
    "total_memory_bytes": 10**10,
    "pipeline": {"schedule": "1F1B", "stages": 2, "microbatches": 2, "local_stages": [0]},
    "model_flops": 1e9,
    "world_size": 2,
}
NUMBERS = [
    0,
    -1,
    1,
    2,
    7,
    0.5,
    1e-320,
    10**6,
    2**31,
    2**53,
    2**63 - 1,
    2**63,
    -(2**63),
    10**30,
    1e308,
    math.nan,
]
ODD_VALUES = [
    None,
    True,
    "",
    "x",
    "-1",
    "9" * 5000,
    "\x1b[2J[/b]<i>|",
    "\ud800",
    [],
    {},
    [[]],
    [[-1, 2**40]],
    [{}],
]
ODD_BYTES = [
    b'"',
    b"\\",
    b"\xff",
    b"\0",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"-",
    b"e99",
    b"nan",
    b"[" * 2000,
]


def drawn_jobs():
    """Hand-drawn jobs reach what the public traces lack: pipelines, and both ranks of a CPU job."""
    pipeline, cpu = [Drawing(rank, 2) for rank in (0, 1)], [Drawing(rank, 2, device=None) for rank in (0, 1)]
    for step, at in enumerate((0, 20, 40)):
        for rank, drawing in enumerate(pipeline):
            operation, peer = (("send", "Dst Rank"), ("recv", "Src Rank"))[rank]
            drawing.step(step, at, at + 20).label(
                "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, at + 1
            )
            for t in (at + 2, at + 6):
                drawing.matmul(t + 2 * rank, t + 1 + 2 * rank).collective(
                    t + 1, t + 2, operation, extra={peer: 1 - rank}
                )
            drawing.op("autograd::engine::evaluate_function: MmBackward0", at + 10, at + 13, tid=AUTOGRAD)
            drawing.matmul(at + 11, at + 13 + rank, tid=AUTOGRAD).collective(
                at + 13 + rank, at + 16, extra={"Seq": step}
            )
            drawing.call("cudaStreamSynchronize", at + 15, at + 16).label(
                "Optimizer.step#AdamW.step", at + 16, at + 18
            )
            drawing.kernel(at + 17, at + 19)
        for rank, drawing in enumerate(cpu):
            sent = shapes([[1024]], dtype="TensorList")
            drawing.step(step, at, at + 20).op(
                "aten::mm", at + 1, at + 5 + 6 * rank, args=shapes([64, 64], [64, 64], dtype="float")
            )
            drawing.op("c10d::allreduce_", at + 5 + 6 * rank, at + 5.1 + 6 * rank, args=sent)
            drawing.label(
                "gloo:all_reduce", at + 5.2 + 6 * rank, at + 14, tid=200, args=shapes([1024], dtype="float")
            )
            drawing.label("Optimizer.step#SGD.step", at + 15, at + 19).op("aten::add_", at + 16, at + 18)
    return [[drawing.document() for drawing in job] for job in (pipeline, cpu)]


def cut_down(document):
    """Step marks, the first few events of each kind, and the launches and operators of the kernels among them."""
    events = document if isinstance(document, list) else document["traceEvents"]
    seen, kept = Counter(), set()
    for index, event in sorted(enumerate(events), key=lambda pair: pair[1].get("ts", 0)):
        family = re.search(
            r"ProfilerStep|Optimizer|nccl|gloo|c10d|param_comms|mm|conv|atten|Sync|Wait|Back|$", event["name"]
        )
        kind = event.get("cat"), family[0]
        seen[kind] += 1
        if seen[kind] <= 4 and (family[0] or event.get("cat") != "python_function"):
            kept.add(index)
    for key in ("correlation", "External id"):
        ids = {events[index].get("args", {}).get(key) for index in kept} - {None, 0}
        kept.update(
            [index for index, event in enumerate(events) if event.get("args", {}).get(key) in ids][:60]
        )
    events = [events[index] for index in sorted(kept)]
    if isinstance(document, list):
        return events
    return document | {"deviceProperties": document.get("deviceProperties", [])[:2], "traceEvents": events}


def real_jobs(corpus, sets):
    paths = [sorted((corpus / name).glob("*.gz"))[:2] for name in sets]
    return [[cut_down(json.loads(gzip.decompress(path.read_bytes()))) for path in job] for job in paths]


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def change_value(rng, root):
    if not (found := list(places(root))):
        return
    container, key = rng.choice(found)
    old, how = container[key], rng.random()
    if how < 0.15:
        del container[key]
    elif how < 0.45 and isinstance(old, int | float):
        container[key] = rng.choice(
            [-old, old + 1, old * 2, old * 1000, old + 10**9, old - 10**5, old + 5 * 10**11]
        )
    elif how < 0.6 and isinstance(old, str):
        container[key] = re.sub(r"\d+", lambda _: str(rng.choice(NUMBERS)), old)
    else:
        container[key] = json.loads(json.dumps(rng.choice(NUMBERS + ODD_VALUES)))


def change_structure(rng, document):
    events = document if isinstance(document, list) else document["traceEvents"]
    if not events:
        return
    event, other, how = rng.choice(events), rng.choice(events), rng.randrange(10)
    key = rng.choice(["ts", "dur", "name", "cat", "pid", "tid", "args"])
    alike = [e for e in events if e.get("cat") == event.get("cat")]
    if how == 0:
        rng.shuffle(events)
    elif how == 1:
        events += json.loads(json.dumps(rng.choice([[event] * 3, alike, events[:200]])))
    elif how == 2:
        choices = [alike, rng.sample(events, len(events) // 3), events[rng.randrange(6) :]]
        gone = set(map(id, rng.choices(choices, [5, 5, 1])[0]))
        events[:] = [e for e in events if id(e) not in gone]
    elif how == 3 and key in other:
        event[key] = other[key]
    elif how == 4:
        value = rng.choice([other.get(key), 0, rng.choice(NUMBERS)])
        for e in alike:
            e[key] = value
    elif how == 5 and isinstance(document, dict):
        header = {
            key: value for key, value in document.items() if key in ("distributedInfo", "deviceProperties")
        }
        change_value(rng, header)
    elif how == 6:
        telling = [e for e in events if re.search(r"Step#|Collective|Input [dD]ims", str(e))]
        change_value(rng, rng.choice(telling or events))
    elif how == 7 and isinstance(event.get("ts"), int | float):
        event["ts"] += rng.choice([-1, 1]) * 10 ** rng.uniform(0, 12)
    else:
        change_value(rng, event)


def change_bytes(rng, text):
    at, size = rng.randrange(len(text) + 1), rng.choice([0, 1, 1, 8, 300])
    filling = rng.choice([b"", rng.choice(ODD_BYTES), rng.randbytes(size), text[at : at + size] * 2])
    return text[:at] if rng.random() < 0.01 else text[:at] + filling + text[at + size :]


def write_case(seed, jobs, folder):
    rng = random.Random(seed)
    documents = json.loads(rng.choice(jobs))
    has_side_files, target = rng.random() < 0.25, rng.randrange(len(documents))
    in_bytes, shared_seed = rng.random() < 0.3, rng.random()
    for index, document in enumerate(documents):
        # Half of the time every rank is changed alike, as by a bug in the profiler.
        is_changed = index == target or shared_seed < 0.5
        own = random.Random(shared_seed)
        rounds = own.choice([1, 2, 4, 12, 40]) * is_changed
        side = json.loads(json.dumps(SIDE_FILE))
        for _ in range(0 if in_bytes else rounds):
            change_structure(own, document)
        text = json.dumps(document).encode()
        for _ in range(rounds if in_bytes else 0):
            text = change_bytes(own, text)
        name = f"rank{index}.trace.json"
        if own.random() < 0.1:
            name, text = f"{name}.gz", gzip.compress(text, 1, mtime=0)
            text = change_bytes(own, text) if is_changed and own.random() < 0.3 else text
        (folder / name).write_bytes(text)
        if has_side_files:
            for _ in range(own.randrange(4) * is_changed):
                change_value(own, side)
            text = json.dumps(side).encode()
            (folder / f"rank{index}{SUFFIX}").write_bytes(
                change_bytes(own, text) if own.random() < 0.05 else text
            )
    return Options(
        jobs=1, peak_tflops=rng.choice([None, None, 100.0]), model_flops=rng.choice([None] * 5 + [1e12])
    )


def check_case(folder, options):
    try:
        result = audit_traces(folder, options)
    except AuditError:
        return "clear error"
    report = json.loads(to_json(result.report))
    assert min(report["ledger_ms"].values()) >= 0, "a negative cause"
    assert math.isclose(sum(report["ledger_ms"].values()), report["step_ms"], rel_tol=1e-6, abs_tol=1e-5), (
        "time is lost"
    )
    lines = [*report_lines(result.report), *note_lines(result.report.notes)]
    text = "".join(line.plain for line in lines) + report_markdown(result.report)
    assert b"\x1b" not in text.encode(), "a control character reaches the terminal"
    return "report"


def out_of_time(*_):
    # Not TimeoutError, which is an OSError and would pass for an unreadable file.
    raise RuntimeError(f"over {CPU_SECONDS} s of CPU")


def run(seeds, jobs, keep):
    outcomes, jobs = Counter(), [json.dumps(job) for job in jobs]
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES,) * 2)
    signal.signal(signal.SIGPROF, out_of_time)
    warnings.simplefilter("error")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(keep, str(seed)) if keep else Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            options = write_case(seed, jobs, folder)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                outcomes[check_case(folder, options)] += 1
            except Exception as error:
                outcomes["failure"] += 1
                frames = [
                    f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename
                ]
                where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
                print(f"seed {seed}: {where}: {error!r:.150}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--sets", nargs="*", default=REAL_SETS, help="the real sets to cut down")
    parser.add_argument("--keep", metavar="DIR", help="keep each case's files here")
    options = parser.parse_args()
    corpus = os.environ.get("MFU_AUDIT_CORPUS")
    jobs = drawn_jobs() + (real_jobs(Path(corpus), options.sets) if corpus else [])
    outcomes = run(range(options.first, options.first + options.count), jobs, options.keep)
    print(json.dumps(outcomes))
    sys.exit("failure" in outcomes)


if __name__ == "__main__":
    main()
