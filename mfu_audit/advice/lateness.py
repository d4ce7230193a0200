"""Finds why a rank is late, by comparing its time in each activity with that of the ranks that do the same work."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum

import numpy as np

from mfu_audit.advice.context import RuleContext
from mfu_audit.job.ranks import StepKey
from mfu_audit.model import Cause, Floats
from mfu_audit.rank.host import DISPATCH, HostActivity
from mfu_audit.replay.edits import Left, Speedup

# A rank is steadily late if it is late in more than this share of the steps.
STEADY = 0.66
# Healthy ranks differ by this share: in compute on a GPU and on a CPU, and in anything that the host does.
_COMPUTE_NOISE, _HOST_NOISE = {"gpu": 0.03, "cpu": 0.2}, 0.1


class Reason(Enum):
    """A possible cause of lateness. Its value is the host's activities that belong to that cause."""

    compute = frozenset[HostActivity]()  # not (), which Python 3.11.2 turns into a bare object
    dataloader = (HostActivity.dataloader,)
    stall = (HostActivity.stall,)
    dispatch = DISPATCH
    allocator = (HostActivity.allocator,)
    gc = (HostActivity.gc,)


@dataclass(frozen=True)
class Lateness:
    """For one reason. The arrays have a row for each rank and a column for each step."""

    reason: Reason
    own_ns: Floats
    # The median of the rank's peers.
    usual_ns: Floats
    # The part of the difference that the device did not hide.
    excess_ns: Floats

    def speedup(self, rank: int, factor: Left, steps: frozenset[StepKey] | None = None) -> Speedup:
        host_activities = self.reason.value
        compute: Left = 1.0 if host_activities else factor
        return Speedup(
            compute=compute, host=dict.fromkeys(host_activities, factor), ranks=frozenset([rank]), steps=steps
        )


def find_lateness(context: RuleContext) -> list[Lateness]:
    """Empty unless two or more ranks have the same steps and some rank waits."""
    ranks = [context.totals.ranks[rank] for rank in context.ranks]
    waits = context.job.stages.pipeline or context.matters(context.totals.cause_ns(Cause.straggler_wait))
    if len(ranks) < 2 or any(found.steps != ranks[0].steps for found in ranks) or not waits:
        return []
    host_ns = np.array([found.host_ns for found in ranks])
    idle_ns = np.array([found.ledger_ns[:, Cause.host_overhead] for found in ranks], float)
    everyone, same_stage, same_work = [list(range(len(ranks)))], _same_stage(context), _same_work(context)
    exposed_ns = idle_ns - peers_median(idle_ns, everyone)
    found = []
    for reason in Reason:
        if reason.value:
            own_ns = host_ns[:, :, list(reason.value)].sum(axis=2).astype(float)
            # Stages differ in their loaders and their number of operators, but none should pause.
            usual_ns = peers_median(
                own_ns, same_stage if reason in (Reason.dataloader, Reason.dispatch) else everyone
            )
            is_exposed = context.is_gpu and reason == Reason.dispatch
            excess_ns = np.minimum(own_ns - usual_ns, exposed_ns if is_exposed else idle_ns)
        else:
            own_ns = np.array([rank.compute_ns - context.slowed_share * rank.slowed_ns for rank in ranks])
            usual_ns = peers_median(own_ns, same_work)
            excess_ns = own_ns - usual_ns
        noise = _HOST_NOISE if reason.value else _COMPUTE_NOISE[context.rating.device.kind]
        found.append(
            Lateness(
                reason, own_ns, usual_ns, np.where(own_ns > (1 + noise) * usual_ns, excess_ns, 0).clip(0)
            )
        )
    return found


def _same_stage(context: RuleContext) -> list[list[int]]:
    stages = context.job.stages
    groups: dict[object, list[int]] = defaultdict(list)
    for index, rank in enumerate(context.ranks):
        groups[stages.stage.get(rank, -1 - rank if rank in stages.pipeline else None)].append(index)
    return list(groups.values())


def _same_work(context: RuleContext) -> list[list[int]]:
    """Ranks whose compute can be compared. A pipeline without replicas has only stages with equal FLOPs for that."""
    groups = _same_stage(context)
    flops = np.array([context.totals.ranks[rank].flops.mean() for rank in context.ranks])
    if len(groups) < len(context.ranks) or not flops.all():
        return groups
    return [np.flatnonzero(np.abs(flops / np.median(flops) - 1) < 0.02).tolist()]


def peers_median(values: Floats, groups: list[list[int]]) -> Floats:
    """For each rank, the median of the others in its group; its own value if it is alone."""
    medians = values.copy()
    for group in groups:
        if len(group) > 8:
            medians[group] = np.median(values[group], axis=0)
            continue
        for index in group if len(group) > 1 else ():
            medians[index] = np.median(values[[peer for peer in group if peer != index]], axis=0)
    return medians
