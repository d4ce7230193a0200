"""The run's ledger: every microsecond of wall time in one category."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mfu_audit.run.attempts import Attempt
from mfu_audit.run.result import CATEGORIES
from mfu_audit.run.stats import Floats, robust_sigma, rolling_median

PRODUCTIVE, SLOWED, CHECKPOINT, LOST_WORK, RESTART, STARTUP_SHUTDOWN = range(len(CATEGORIES))
SLOWED_BY = 0.10

Rows = NDArray[np.int64]  # stretches of the run in order, with the microseconds of each category in each


@dataclass(frozen=True)
class NormalStep:
    time_us: float
    jitter_us: float


@dataclass(frozen=True)
class StepRows:
    """One row for each step of an attempt."""

    rows: Rows
    warm_up_us: int  # from the attempt's start to where a normal first step would have begun
    drag_us: dict[int, int]  # by the step of the checkpoint


def normal_step(attempts: list[Attempt], lags_us: list[Floats]) -> NormalStep | None:
    """A step of these attempts with no slow rank and no save in it, in the run's quicker periods."""
    healthy = [attempt.step_us - lag_us for attempt, lag_us in zip(attempts, lags_us, strict=True)]
    clean = np.concatenate([us[_free_of_saves(a)] for a, us in zip(attempts, healthy, strict=True)])
    if len(clean) < 3:  # a save is always in flight
        clean = np.concatenate([(us - _stalls_us(a))[1:] for a, us in zip(attempts, healthy, strict=True)])
    if not len(clean):
        return None
    periods = np.array_split(clean, min(20, max(1, len(clean) // 15)))
    time_us = float(np.quantile([np.median(period) for period in periods], 0.15, method="lower"))
    return NormalStep(max(time_us, 1.0), float(np.median([robust_sigma(period) for period in periods])))


def step_rows(attempt: Attempt, normal: NormalStep | None, lag_us: Floats, lost_steps: int) -> StepRows:
    rows = np.zeros((attempt.steps, len(CATEGORIES)), np.int64)
    if normal is None or not attempt.steps:  # a lone first step cannot be told from the start-up
        return StepRows(rows, int(attempt.step_us.sum()), {})
    work_us = attempt.step_us.copy()
    work_us[0] = min(work_us[0], round(normal.time_us))
    warm_up_us = int(attempt.step_us[0] - work_us[0])

    rows[:, CHECKPOINT] = _stalls_us(attempt)
    work_us -= rows[:, CHECKPOINT]
    drags_us = {}
    free = np.flatnonzero(_free_of_saves(attempt))
    for checkpoint in attempt.checkpoints:
        during = slice(max(checkpoint.step, 1), checkpoint.busy_until_step)
        # Against the steps around it, so that a slow rank is not charged to the saves.
        position = int(free.searchsorted(checkpoint.step))
        around_us = work_us[free[max(0, position - 10) : position + 10]]
        usual_us = max(normal.time_us, float(np.median(around_us)) if len(around_us) else 0.0)
        drag_us = _net_excess_us(work_us[during] - usual_us)
        rows[during, CHECKPOINT] += drag_us
        work_us[during] -= drag_us
        drags_us[checkpoint.step] = int(drag_us.sum())

    limit_us = normal.time_us * (1 + SLOWED_BY)
    slowed = (
        (work_us > max(limit_us, normal.time_us + 4 * normal.jitter_us))
        | (rolling_median(work_us.astype(float), 7) > max(limit_us, normal.time_us + normal.jitter_us))
        | (lag_us > 0)
    )
    rows[:, SLOWED] = np.where(slowed, np.maximum(work_us - round(normal.time_us), 0), 0)
    rows[:, PRODUCTIVE] = work_us - rows[:, SLOWED]

    lost = slice(attempt.steps - lost_steps, attempt.steps)
    rows[lost, LOST_WORK] = work_us[lost]
    rows[lost, [PRODUCTIVE, SLOWED]] = 0
    return StepRows(rows, warm_up_us, drags_us)


def final_save_us(attempt: Attempt) -> int:
    """The stall of a save that followed the attempt's last step."""
    return sum(save.stall_us for save in attempt.checkpoints if save.step == attempt.steps > 0)


def single_row(category: int, time_us: int) -> Rows:
    row = np.zeros((1, len(CATEGORIES)), np.int64)
    row[0, category] = time_us
    return row


def _stalls_us(attempt: Attempt) -> NDArray[np.int64]:
    stalls_us = np.zeros(attempt.steps, np.int64)
    for checkpoint in attempt.checkpoints:
        if 0 < checkpoint.step < attempt.steps:
            stalls_us[checkpoint.step] = checkpoint.stall_us
    return np.clip(stalls_us, 0, attempt.step_us)


def _free_of_saves(attempt: Attempt) -> NDArray[np.bool_]:
    free = np.arange(attempt.steps) > 0
    for checkpoint in attempt.checkpoints:
        free[checkpoint.step : checkpoint.busy_until_step] = False
    return free


def _net_excess_us(excess_us: Floats) -> NDArray[np.int64]:
    """The positive parts, scaled to the sum of all, so that mere jitter adds up to nothing."""
    positive_us = np.maximum(excess_us, 0)
    share = max(float(excess_us.sum()), 0.0) / max(float(positive_us.sum()), 1.0)
    return np.floor(positive_us * share).astype(np.int64)
