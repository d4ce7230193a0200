"""The job's mean step under each of several edits."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from mfu_audit.ledger.host import Doing
from mfu_audit.ledger.job import Job
from mfu_audit.replay.collapse import Collapsed, WhatIf
from mfu_audit.replay.edits import DISPATCH, Edit
from mfu_audit.replay.solve import Solver

# Collapses every capture of the job, in order, for these what-ifs.
CollapseAll = Callable[[list[WhatIf]], Iterable[Collapsed]]

_PROFILER_NOTICEABLE = 0.03


class Replayer:
    def __init__(self, job: Job, collapse_all: CollapseAll) -> None:
        self._job, self._collapse_all = job, collapse_all
        self._solver: Solver | None = None
        self.recorded_ns = job.mean(lambda sums: sums.dur_ns)
        self._unedited_ns = self.recorded_ns
        self._baseline = self._without_profiler()

    @property
    def error(self) -> float:
        """How far the unedited replay is from the recorded step. Known once `steps_ns` has been called."""
        return abs(self._unedited_ns / self.recorded_ns - 1)

    def steps_ns(self, edits: list[Edit]) -> list[float]:
        """With the profiler's own cost taken out, where it is known."""
        return self._run([(edit, self._baseline) for edit in edits])

    def _run(self, what_ifs: list[WhatIf]) -> list[float]:
        graphs = list(self._collapse_all(what_ifs))
        self._solver = self._solver or Solver(graphs)
        replayed, weights = self._solver.run(graphs), np.array(self._job.weights)
        self._unedited_ns = float(weights @ replayed.as_recorded_ns)
        return [float(step_ns) for step_ns in weights @ replayed.steady_ns[:, 1:]]

    def _without_profiler(self) -> Mapping[Doing, float]:
        """The cut in the host's time that brings the replay down to the unprofiled step."""
        cost_ns = self._job.plans[0].profiler_ns
        if cost_ns < _PROFILER_NOTICEABLE * self.recorded_ns:
            return {}
        is_gpu = self._job.rating.device.kind == "gpu"

        def cut(depth: float) -> dict[Doing, float]:
            # The profiler's cost is per operator, so dispatch goes first, and long pauses only after it.
            factors = dict.fromkeys((*DISPATCH, Doing.profiler), max(0.0, 1 - depth))
            return factors | {Doing.stall: min(1.0, 2 - depth)}

        depths = np.linspace(0, 1 + is_gpu, 9)
        steps_ns = np.array(self._run([((), cut(depth)) for depth in depths]))
        saved_ns = np.maximum.accumulate(steps_ns[0] - steps_ns)
        # Of the cuts that save the same, the least: a deeper one would hide a real loss.
        rising = np.r_[True, np.diff(saved_ns) > 0]
        return cut(float(np.interp(cost_ns, saved_ns[rising], depths[rising])))
