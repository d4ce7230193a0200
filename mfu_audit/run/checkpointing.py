"""What a save cost this run, and how often it should have saved."""

from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median

from mfu_audit.run.attempts import Attempt
from mfu_audit.run.intervals import daly_interval_s, expected_goodput
from mfu_audit.run.ledger import StepRows
from mfu_audit.run.notes import Note
from mfu_audit.run.result import Checkpointing, Failure
from mfu_audit.run.units import counted

_FEW_FAILURES = 5


def assess_checkpointing(
    attempts: list[Attempt],
    ledgers: list[StepRows],
    failures: list[Failure],
    mtbf_s: float | None,
    step_s: float | None,
) -> tuple[Checkpointing | None, list[Note]]:
    saves = [
        (save, ledger.drag_us.get(save.step, 0))
        for attempt, ledger in zip(attempts, ledgers, strict=True)
        for save in attempt.checkpoints
        if save.step > 0
    ]
    if not saves or step_s is None:
        message = (
            "No checkpoint was seen. Only torch.save and torch.distributed.checkpoint are; "
            "other saves show as slowed steps."
        )
        return None, [] if saves else [Note("no-checkpoints", message)]
    stall_s = fmean(save.stall_us for save, _ in saves) / 1e6
    drag_s = fmean(drag_us for _, drag_us in saves) / 1e6
    cost_s = max(stall_s + drag_s, 1e-6)
    gaps = [
        later - earlier
        for attempt in attempts
        for earlier, later in pairwise([0, *(save.step for save in attempt.checkpoints if save.step > 0)])
    ]
    interval_s = median(gaps) * step_s
    measured = Checkpointing(len(saves), stall_s, drag_s, cost_s, interval_s)
    if not mtbf_s:
        message = (
            "The run did not fail, so it gives no best interval. For a failure rate that you expect: "
            f"mfu-audit plan --checkpoint-cost {cost_s:.3g}s --mtbf TIME"
        )
        return measured, [Note("no-failures", message)]

    restart_s = fmean([failure.restart_s for failure in failures if failure.restart_s is not None] or [0.0])
    # Saves cannot come faster than they are written.
    writing_steps = median(save.busy_until_step - save.step for save, _ in saves)
    best_steps = round(max(daly_interval_s(cost_s, mtbf_s) / step_s, writing_steps))
    now, best = (expected_goodput(s, cost_s, mtbf_s, restart_s) for s in (interval_s, best_steps * step_s))
    advised = replace(
        measured,
        best_interval_s=best_steps * step_s,
        best_interval_steps=best_steps,
        goodput_gain=max(best - now, 0.0),
    )
    if len(failures) >= _FEW_FAILURES:
        return advised, []
    message = f"The time between failures and the best interval rest on {counted(len(failures), 'failure')}."
    return advised, [Note("few-failures", message)]
