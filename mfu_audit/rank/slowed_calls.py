"""On a CPU, finds the calls that took much longer than the same call did at its quickest.

The profiler's records fragment the heap, so a call that allocates must often fault in new pages. That can make it ten
times as slow, while its neighbours run as usual. So the profiler's cost is looked for in such calls first.
"""

import numpy as np

from mfu_audit.intervals import distinct_rows, ordinals
from mfu_audit.model import Floats
from mfu_audit.rank.activity import ON_HOST
from mfu_audit.rank.steps import StepMarks
from mfu_audit.rank.work import Work

# In CPU captures that the profiler did not slow, the mean call took about 1.1 to 1.3 times as long as its quickest.
_USUAL_OVER_QUICKEST = 1.25


def slowed_ns(marks: StepMarks, work: Work) -> Floats:
    """For each row of `work`, its time beyond the usual. All zeros for a GPU job.

    Calls with a known shape are the same if their Ops are. Others must also have the same place in steps
    of equal FLOPs.
    """
    slowed = np.zeros(len(work.op))
    rows = np.flatnonzero(work.stream == ON_HOST)
    step = marks.step_at(work.launch_ns[rows])
    rows, step = rows[step >= 0], step[step >= 0]
    if not len(rows):
        return slowed
    op, share, dur_ns = work.op[rows], work.share[rows], work.dur_ns[rows]
    flops = work.per_row([found.cost.flops or 0.0 for found in work.ops])[rows] * share
    step_kind = np.unique(np.bincount(step, flops).astype(np.float32), return_inverse=True)[1][step]
    _, op_in_step = distinct_rows(step, op)
    place = step_kind, np.bincount(op_in_step)[op_in_step], ordinals(op_in_step)
    first, call = distinct_rows(op, *(np.where(flops > 0, -1, column) for column in place))
    # A pause or a nested operator can split a call into several rows.
    quickest_ns = np.full(len(first), np.inf)
    np.minimum.at(quickest_ns, call, dur_ns / share)
    slowed[rows] = (dur_ns - _USUAL_OVER_QUICKEST * share * quickest_ns[call]).clip(0)
    return slowed
