"""`history` on a terminal."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mfu_audit.render.run.screen import paragraph, screen
from mfu_audit.run.result import Checkpointing, Failure, History, Pauses, SlowRank, Suspect
from mfu_audit.run.units import counted, duration_text, ranks_text

CATEGORY_LABELS = {
    "productive": "productive steps",
    "slowed": "slowed steps",
    "checkpoint": "checkpoint stalls",
    "lost_work": "work lost to failures",
    "restart": "restarts",
    "startup_shutdown": "start-up and shutdown",
}
FAILURE_LABELS = {
    "out_of_memory": "out of memory",
    "collective_timeout": "collective timeout",
    "gpu_fault": "GPU or ECC fault",
    "preemption": "pre-emption",
    "user_error": "user error",
    "crash": "crash",
    "network": "network",
    "storage": "storage",
    "unknown": "unknown cause",
}
_LISTED = 8
_BAR_WIDTH = 50
_Item = TypeVar("_Item")


def history_text(history: History) -> str:
    headline = (
        f"{counted(history.world_size, 'rank')}, to step {history.last_step:,}      "
        f"wall time {duration_text(history.wall_s)}      goodput {history.goodput:.1%}"
    )
    if history.normal_step_s:
        headline += f"      normal step {duration_text(history.normal_step_s)}"
    return screen(
        [
            [headline],
            _ledger(history),
            _failures(history),
            _checkpoints(history.checkpointing) if history.checkpointing else [],
            _slow_ranks(history),
            _pauses(history.pauses) if history.pauses else [],
            _suspects(history),
            _all_clear(history),
        ]
    )


def _ledger(history: History) -> list[str]:
    lines = []
    for category, time_s in history.ledger_s.items():
        share = time_s / history.wall_s if history.wall_s else 0.0
        bar = "█" * round(share * _BAR_WIDTH)
        lines.append(f"  {CATEGORY_LABELS[category]:<23}{duration_text(time_s):>10}  {share:6.1%}  {bar}")
    return lines


def _listed(items: Sequence[_Item], describe: Callable[[_Item], list[str]]) -> list[str]:
    lines = [line for item in items[:_LISTED] for line in describe(item)]
    return lines + ([f"  and {len(items) - _LISTED} more; --json has all"] if len(items) > _LISTED else [])


def _failures(history: History) -> list[str]:
    if history.mtbf_s is None:
        return []
    title = f"{counted(len(history.failures), 'failure')}, one every {duration_text(history.mtbf_s)}"
    if len(history.failures) > _LISTED:
        kinds = [failure.kind for failure in history.failures]
        title += ": " + ", ".join(
            f"{kinds.count(k)} {label}" for k, label in FAILURE_LABELS.items() if k in kinds
        )
        return [*paragraph(f"{title}. The latest:", ""), *_listed(history.failures[::-1], _failure)]
    return [title, *_listed(history.failures, _failure)]


def _failure(failure: Failure) -> list[str]:
    where = "" if failure.rank is None else f", first on rank {failure.rank} ({failure.host})"
    cost = f"{counted(failure.lost_steps, 'step')} lost ({duration_text(failure.lost_s)})"
    if failure.restart_s is not None:
        cost += f", restart {duration_text(failure.restart_s)}"
    summary = f"after step {failure.last_step:,}: {FAILURE_LABELS[failure.kind]}{where}; {cost}"
    return [*paragraph(summary), *paragraph(failure.evidence, "    ")]


def _checkpoints(saving: Checkpointing) -> list[str]:
    lines = [
        f"{counted(saving.saves, 'checkpoint')}, every {duration_text(saving.interval_s)} of training",
        f"  each costs {duration_text(saving.cost_s)}: a stall of {duration_text(saving.stall_s)}, "
        f"and {duration_text(saving.drag_s)} of drag on the steps around it",
    ]
    if saving.best_interval_s and saving.best_interval_steps and saving.goodput_gain is not None:
        best = (
            f"every {duration_text(saving.best_interval_s)} ({counted(saving.best_interval_steps, 'step')})"
        )
        if saving.goodput_gain < 0.001:
            lines.append(f"  the interval is fine: the best one, {best}, would gain under 0.1 points")
        else:
            lines.append(f"  save {best}: expected gain {saving.goodput_gain * 100:.1f} points of goodput")
    return lines


def _slow_ranks(history: History) -> list[str]:
    if not history.slow_ranks:
        return []
    lines = ["Slow ranks", *_listed(history.slow_ranks, _slow_rank)]
    for host in history.slow_hosts[:_LISTED]:
        if len(host.ranks) > 1 or len(host.attempts) > 1:
            lines += paragraph(
                f"host {host.host} was slow for {counted(host.steps, 'step')} "
                f"({ranks_text(host.ranks)}; {counted(len(host.attempts), 'start')} of the job)"
            )
    advice = "A steadily slow rank suggests its hardware or its host: check with `mfu-audit doctor`."
    if any(slow.from_start for slow in history.slow_ranks):
        advice += " One that is slow from the start may have more work; `mfu-audit profile` shows which."
    return lines + paragraph(advice)


def _slow_rank(slow: SlowRank) -> list[str]:
    return paragraph(
        f"rank {slow.rank} ({slow.host}): {slow.slowdown:.0%} slower than its peers in steps "
        f"{slow.first_step:,}-{slow.last_step:,}, {duration_text(slow.lag_s)} behind in all"
    )


def _pauses(pauses: Pauses) -> list[str]:
    title = f"{counted(pauses.count, 'pause')} of one rank at a time, {duration_text(pauses.lag_s)} in all"
    if pauses.rotating:
        advice = (
            f"They move between {counted(len(pauses.ranks), 'rank')}, so no device is to blame. "
            "Garbage collection is the usual cause: "
            "call gc.disable(), and gc.collect() on all ranks at the same step."
        )
    else:
        advice = f"Most are on rank {pauses.ranks[0]}: look for work that only it does, such as logging."
    return [title, *paragraph(advice)]


def _suspects(history: History) -> list[str]:
    if not history.corruption_suspects:
        return []
    advice = (
        "A bad batch can look the same. To be sure, replay those steps on this host and on another with "
        "`mfu-audit watch --fingerprint`, and `compare` the two."
    )
    return [
        "Suspects for silent corruption",
        *_listed(history.corruption_suspects, _suspect),
        *paragraph(advice),
    ]


def _suspect(suspect: Suspect) -> list[str]:
    signs = []
    if suspect.spikes:
        signs.append(
            f"{counted(suspect.spikes, 'spike')} (up to {suspect.largest_ratio:.3g} times its peers)"
        )
    if suspect.not_finite:
        signs.append(counted(suspect.not_finite, "NaN or infinite value"))
    return paragraph(
        f"{ranks_text(suspect.ranks)} ({suspect.host}): {' and '.join(signs)} in its gradient norm, "
        f"first at step {suspect.steps[0]:,}"
    )


def _all_clear(history: History) -> list[str]:
    """Says only what was looked for."""
    codes = {note.code for note in history.notes}
    compared = history.ranks_seen > 1
    clear = [
        name
        for name, is_clear in (
            ("failure", not history.failures),
            ("slow rank", compared and not history.slow_ranks and "too-few-steps" not in codes),
            (
                "suspect for silent corruption",
                compared and not history.corruption_suspects and not codes & {"no-norms", "identical-norms"},
            ),
        )
        if is_clear
    ]
    return [f"No {', no '.join(clear)}."] if clear else []
