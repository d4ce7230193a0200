"""Does the advice pay what it promised? Plant a fault, record, apply the first finding's fix, measure again.

    python benchmarks/advice.py [--device cuda] [--rounds 3] [--steps 6] [--set NAME] [--only NAME ...]

No constant was set on the jobs of `speech`; some were on the other sets. Each round runs
every fault once, so that a slow spell of the machine spreads over all of them. The prediction is for the mean
step, and so is the real gain: it is measured between two unprofiled jobs that take turns. Needs torch and psutil.
"""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

import psutil
from advice_faults import CUDA_MODELS, SETS, Fault

from mfu_audit.advice.action import ActionKind
from mfu_audit.options import Options
from mfu_audit.pipeline import audit_traces

TIMED = Path(__file__).with_name("timed.py")
# A gain is the difference of two noisy means. With 48 short steps, its standard error was often 10 to 20% of it.
WARM_UP_STEPS, LEAST_TIMED_STEPS, TIMED_MS = 5, 50, 12_000


class Trial(NamedTuple):
    fault: Fault
    # The finding's range and the real gain, in ms. None if the planted fault was not the first finding.
    predicted_ms: tuple[float, float, float] | None = None
    real_ms: float = 0.0

    @property
    def error(self) -> float:
        return abs(self.predicted_ms[1] / self.real_ms - 1)


class Job:
    def __init__(self, fault: Fault, flags: str, device: str, steps: int, *wrapper: str) -> None:
        model = CUDA_MODELS[fault.script] if device == "cuda" else fault.cpu_model
        torchrun = (
            f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {fault.ranks}"
        )
        launcher = torchrun.split() if fault.ranks > 1 else []
        options = f"--device {device} --steps {steps} {model} {fault.job} {flags}"
        command = [*wrapper, sys.executable, *launcher, TIMED, fault.script, *options.split()]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process = psutil.Popen(command, stdout=PIPE, stderr=STDOUT, text=True, env=env)
        self.output = ""
        self.resumed_s: list[float] = []

    def signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(number)

    def take_turn(self) -> bool:
        """Lets the job run its next ten steps, and says whether it has more."""
        self.resumed_s.append(time.time())
        self.signal(signal.SIGCONT)
        for line in self.process.stdout:
            if line == "TURN\n":
                self.signal(signal.SIGSTOP)
                return True
            self.output += line
        return False

    def step_ms(self) -> float:
        """The mean, once the job has ended, without the steps in which it was stopped."""
        output = self.output + self.process.stdout.read()
        self.process.wait()
        if not (result := re.search(r"STEPS (.*)", output)):
            sys.exit(f"{self.process.args} failed:\n{output[-3000:]}")
        steps = json.loads(result[1])[WARM_UP_STEPS:]
        return statistics.fmean(
            ms
            for end_s, ms in steps
            if not any(end_s - ms / 1000 <= at_s <= end_s for at_s in self.resumed_s)
        )


def take_turns(jobs: list[Job]) -> list[float]:
    """One job runs at a time. So all run the same steps at nearly the same time, and share any slow spell."""
    running = jobs
    try:
        for job in jobs:
            job.signal(signal.SIGSTOP)
        while running := [job for job in running if job.take_turn()]:
            pass
    finally:
        for job in jobs:
            job.signal(signal.SIGCONT)
    return [job.step_ms() for job in jobs]


def run_trial(fault: Fault, device: str, recorded_steps: int = 6) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        profile = f"-m mfu_audit profile --out={folder} --skip=10 --steps={recorded_steps} --".split()
        Job(fault, fault.planted, device, 30, sys.executable, *profile).step_ms()
        result = audit_traces(Path(folder), Options())
    findings = result.report.findings
    if not findings or findings[0].rule != fault.rule:
        print(f"{fault.name:<26}MISSED: {[(f.rule, round(f.gain_ms, 1)) for f in findings]}", flush=True)
        return Trial(fault)
    first, actions = findings[0], result.actions[fault.rule]
    fixed = fault.fixed.format(*(action.value for action in actions))
    if actions and actions[0].kind == ActionKind.NO_CHECKPOINTING:
        fixed = fault.fixed_if_off
    steps = WARM_UP_STEPS + max(LEAST_TIMED_STEPS, round(TIMED_MS / result.report.real_step_ms))
    before_ms, after_ms = take_turns([Job(fault, flags, device, steps) for flags in (fault.planted, fixed)])
    trial = Trial(fault, (first.gain_low_ms, first.gain_ms, first.gain_high_ms), before_ms - after_ms)
    figures = "".join(f"{ms:8.1f}" for ms in (before_ms, *trial.predicted_ms, trial.real_ms))
    print(f"{fault.name:<26}{figures}{trial.error:8.0%}", flush=True)
    return trial


def summarize(trials: list[Trial]) -> None:
    found = [trial for trial in trials if trial.predicted_ms]
    print("median error by fault")
    for fault in dict.fromkeys(trial.fault for trial in trials):
        errors = [trial.error for trial in found if trial.fault is fault]
        print(
            f"  {fault.name:<26}{fault.rule:<24}{f'{statistics.median(errors):.0%}' if errors else 'missed':>8}"
        )
    print(f"planted fault first in {len(found)} of {len(trials)} runs ({len(found) / len(trials):.0%})")
    if found:
        inside = sum(trial.predicted_ms[0] <= trial.real_ms <= trial.predicted_ms[2] for trial in found)
        widths = [trial.predicted_ms[2] / max(trial.predicted_ms[0], 1e-9) for trial in found]
        print(f"real gain inside the range in {inside} of {len(found)} ({inside / len(found):.0%})")
        print(f"median error of the best estimate: {statistics.median(trial.error for trial in found):.1%}")
        print(f"median of the high end over the low end: {statistics.median(widths):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="how many steps `profile` records")
    parser.add_argument("--set", choices=SETS, help="default: all")
    parser.add_argument("--only", nargs="*", help="faults or rules whose name holds one of these words")
    args = parser.parse_args()
    for name in [args.set] if args.set else SETS:
        faults = [fault for fault in SETS[name] if fault.cpu_model is not None]
        if args.device == "cuda":
            import torch

            faults = [fault for fault in SETS[name] if fault.ranks <= torch.cuda.device_count()]
        faults = [
            f for f in faults if not args.only or any(word in f"{f.name} {f.rule}" for word in args.only)
        ]
        if faults:
            print(
                f"\n{name:<26}"
                + "".join(f"{head:>8}" for head in ("step ms", "low", "best", "high", "real", "error"))
            )
            summarize(
                [run_trial(fault, args.device, args.steps) for _ in range(args.rounds) for fault in faults]
            )


if __name__ == "__main__":
    main()
