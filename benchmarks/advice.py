"""Does the advice pay what it promised? Plant a fault, record, apply the top finding's fix, measure again.

    python benchmarks/advice.py [--device cuda] [--rounds 3] [--only NAME ...]

Each round runs every fault once, so that a slow spell of the machine spreads over all of them. The real
gain is the change in the median step, as the example itself times it, between two unprofiled jobs that
take turns. It needs torch and psutil.
"""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import mfu_audit

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_gpt.py"
CUDA_MODEL = "--layers 12 --width 1024 --heads 16 --seq-len 1024 --vocab 50304 --batch 8"


@dataclass(frozen=True)
class Fault:
    name: str
    rule: str
    planted: str
    # The flags that replace `planted`. `{}` takes the value that `value` finds in the finding's fix.
    fixed: str = ""
    value: str = ""
    job: str = ""
    # Sizes at which a CPU shows the fault; None where it cannot. On CUDA, CUDA_MODEL replaces them.
    cpu_model: str | None = "--layers 2"
    ranks: int = 1


WORKERS = r"num_workers=(\d+)"
DDP = "--parallel ddp"
# Where the gain is a difference between two ranks' compute, a shared machine's noise would drown it.
SLEEPING = "--width 32 --seq-len 16 --sleep-ms 2"
FAULTS = [
    Fault(
        "loader sleeps",
        "dataloader-stall",
        "--slow-loader-ms 100",
        "--slow-loader-ms 100 --workers {}",
        WORKERS,
    ),
    Fault(
        "loader computes",
        "dataloader-stall",
        "--slow-loader-ms 40",
        "--slow-loader-ms 40 --workers {}",
        WORKERS,
        "--slow-loader-by work",
    ),
    Fault("rank sleeps", "slow-rank", "--slow-rank-ms 80", job=DDP, cpu_model=SLEEPING, ranks=2),
    Fault("rank computes", "slow-rank", "--slow-rank-ms 200 --slow-rank-by work", job=DDP, ranks=2),
    Fault("garbage collection", "gc-pause", "--gc-every 1"),
    Fault(
        "full checkpointing",
        "full-recompute",
        "--checkpointing reentrant",
        "--checkpointing selective",
        cpu_model="--layers 2 --width 768 --seq-len 64 --batch 2",
    ),
    Fault(
        "unfused attention",
        "unfused-attention",
        "--unfused-attention",
        cpu_model="--layers 2 --width 128 --seq-len 1024 --batch 1",
    ),
    Fault(
        "unfused optimizer",
        "unfused-optimizer",
        "--unfused-optimizer",
        cpu_model="--layers 2 --width 768 --seq-len 16 --batch 1",
    ),
    Fault(
        "tiny buckets",
        "small-buckets",
        "--bucket-mb 0.0001",
        "--bucket-mb {}",
        r"bucket_cap_mb=(\d+)",
        DDP,
        "--layers 16 --width 32 --seq-len 16 --batch 1",
        ranks=2,
    ),
    Fault(
        "reduce every micro-batch",
        "sync-every-microbatch",
        "--sync-every-microbatch",
        job=f"{DDP} --accumulate 4",
        cpu_model="--layers 2 --width 512 --seq-len 16 --batch 1",
        ranks=2,
    ),
    Fault(
        "one micro-batch",
        "few-microbatches",
        "--microbatches 1",
        "--microbatches {}",
        r"into (\d+) micro",
        "--parallel pp --schedule gpipe --batch 8",
        SLEEPING,
        ranks=2,
    ),
    Fault(
        "heavy last stage",
        "stage-imbalance",
        "--layers 2 --heavy-last-stage 4",
        "--layers 6",
        job="--parallel pp --batch 8 --microbatches 8",
        cpu_model=SLEEPING,
        ranks=2,
    ),
    Fault("fp32", "fp32-matmul", "--dtype fp32", cpu_model=None),
    Fault("odd vocabulary", "gemm-alignment", "--vocab 50257", "--vocab {}", r" to (\d+)", cpu_model=None),
    Fault("eager elementwise", "unfused-elementwise", "", "--compile", cpu_model=None),
    Fault("syncs", "host-sync", "--item-syncs", job="--compile", cpu_model=None),
]


class Job:
    def __init__(self, fault: Fault, flags: str, device: str, steps: int, *wrapper: str) -> None:
        model = CUDA_MODEL if device == "cuda" else fault.cpu_model
        torchrun = (
            f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {fault.ranks}"
        )
        options = f"--device {device} --steps {steps} {model} {fault.job} {flags}"
        command = [*wrapper, sys.executable, *torchrun.split() * (fault.ranks > 1), EXAMPLE, *options.split()]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - `step_ms` closes it
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process = psutil.Popen(command, stdout=self.log, stderr=self.log, env=env)

    def signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(number)

    def step_ms(self) -> float:
        """The median, once the job has ended."""
        self.process.wait()
        with self.log:
            self.log.seek(0)
            output = self.log.read()
        if not (result := re.search(r"RESULT (.*)", output)):
            sys.exit(f"{self.process.args} failed:\n{output[-3000:]}")
        return json.loads(result[1])["step_ms"]


def take_turns(jobs: list[Job], turn_s: float) -> list[float]:
    """One job runs at a time, so that a slow spell reaches all. The median passes over the cut steps."""
    try:
        while running := [job for job in jobs if job.process.poll() is None]:
            for job in running:
                for other in running:
                    other.signal(signal.SIGCONT if other is job else signal.SIGSTOP)
                with suppress(psutil.TimeoutExpired):
                    job.process.wait(turn_s)
    finally:
        for job in jobs:
            job.signal(signal.SIGCONT)
    return [job.step_ms() for job in jobs]


def trial(fault: Fault, device: str) -> float | None:
    """The predicted gain's error, or None if the planted fault is not the first finding."""
    with tempfile.TemporaryDirectory() as folder:
        profile = (
            sys.executable,
            "-m",
            "mfu_audit",
            "profile",
            f"--out={folder}",
            "--skip=10",
            "--steps=5",
            "--",
        )
        step_ms = Job(fault, fault.planted, device, 17, *profile).step_ms()
        findings = mfu_audit.analyze(folder).to_dict()["findings"]
    if not findings or findings[0]["rule"] != fault.rule:
        print(
            f"{fault.name:<26}MISSED: {[(f['rule'], round(f['gain_ms'], 1)) for f in findings]}", flush=True
        )
        return None
    value = re.search(fault.value, findings[0]["fix"]).group(1) if fault.value else ""
    jobs = [Job(fault, flags, device, 26) for flags in (fault.planted, fault.fixed.format(value))]
    before_ms, after_ms = take_turns(jobs, turn_s=6 * step_ms / 1000)
    predicted_ms, real_ms = findings[0]["gain_ms"], before_ms - after_ms
    error = abs(predicted_ms - real_ms) / abs(real_ms)
    print(
        f"{fault.name:<26}{fault.rule:<24}{before_ms:8.1f}{predicted_ms:11.1f}{real_ms:8.1f}{error:8.0%}",
        flush=True,
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="faults or rules whose name holds one of these words")
    args = parser.parse_args()
    faults = [fault for fault in FAULTS if fault.cpu_model is not None]
    if args.device == "cuda":
        import torch

        faults = [fault for fault in FAULTS if fault.ranks <= torch.cuda.device_count()]
    faults = [f for f in faults if not args.only or any(word in f"{f.name} {f.rule}" for word in args.only)]
    if not faults:
        parser.error("no fault can run with these options")
    print(f"{'fault':<26}{'first finding':<24}{'step ms':>8}{'predicted':>11}{'real':>8}{'error':>8}")
    trials = [(fault, trial(fault, args.device)) for _ in range(args.rounds) for fault in faults]
    print("\nmedian error by fault")
    for fault in faults:
        errors = [error for tried, error in trials if tried is fault and error is not None]
        print(f"  {fault.name:<26}{f'{statistics.median(errors):.0%}' if errors else 'missed':>8}")
    errors = [error for _, error in trials if error is not None]
    print(f"planted fault first in {len(errors)} of {len(trials)} runs ({len(errors) / len(trials):.0%})")
    if errors:
        print(f"median error of the predicted gain: {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main()
