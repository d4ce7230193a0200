"""What `history` finds. Times are seconds since the run began; steps are numbered over the whole run."""

from dataclasses import dataclass

from mfu_audit.run.notes import Note

CATEGORIES = ("productive", "slowed", "checkpoint", "lost_work", "restart", "startup_shutdown")


@dataclass(frozen=True)
class AttemptSummary:
    attempt: int
    start_s: float
    duration_s: float
    world_size: int
    resumed_from_step: int
    resume_basis: str  # start, optimizer, checkpoint or assumed
    steps: int
    lost_steps: int
    outcome: str  # finished, failed, stopped or open


@dataclass(frozen=True)
class Failure:
    attempt: int
    kind: str
    rank: int | None
    host: str | None
    evidence: str
    time_s: float
    last_step: int
    lost_steps: int
    lost_s: float
    restart_s: float | None  # None if the job did not train again


@dataclass(frozen=True)
class SlowRank:
    """One stretch of steps in which one rank was steadily slower than its peers."""

    attempt: int
    rank: int
    host: str
    first_step: int
    last_step: int
    detected_step: int  # a log that ended here would already name it
    slowdown: float  # 0.2 is 20% more time outside collective waits than its peers
    lag_s: float
    from_start: bool


@dataclass(frozen=True)
class SlowHost:
    host: str
    ranks: tuple[int, ...]
    attempts: tuple[int, ...]
    steps: int
    slowdown: float


@dataclass(frozen=True)
class Pauses:
    """Single steps in which one rank kept the others waiting."""

    count: int
    lag_s: float
    ranks: tuple[int, ...]  # the most frequent first
    rotating: bool


@dataclass(frozen=True)
class Suspect:
    """Gradient norms that spike, or are not finite, on one device or host alone."""

    host: str
    ranks: tuple[int, ...]
    spikes: int
    not_finite: int
    largest_ratio: float | None
    steps: tuple[int, ...]  # the first 20


@dataclass(frozen=True)
class Checkpointing:
    saves: int
    stall_s: float  # this and the next two are means for one save
    drag_s: float
    cost_s: float
    interval_s: float
    best_interval_s: float | None = None
    best_interval_steps: int | None = None
    goodput_gain: float | None = None


@dataclass(frozen=True)
class TimelineSeries:
    """The wall time in equal bins: bin i spans edges_s[i] to edges_s[i + 1]."""

    edges_s: tuple[float, ...]
    seconds: dict[str, tuple[float, ...]]  # for each of CATEGORIES, its seconds in each bin


@dataclass(frozen=True)
class StepTimeSeries:
    """Point i sums up consecutive steps of one attempt, from step[i]. First steps are left out."""

    attempt: tuple[int, ...]
    step: tuple[int, ...]
    time_s: tuple[float, ...]
    median_s: tuple[float, ...]
    max_s: tuple[float, ...]


@dataclass(frozen=True)
class SlownessSeries:
    """A heat map, slowdown[row][column], of each rank against its peers. None where it has no log."""

    ranks: tuple[int, ...]  # the rows: every rank, or the slowest if there are too many
    attempt: tuple[int, ...]  # this and the next two describe the columns
    step: tuple[int, ...]
    time_s: tuple[float, ...]
    slowdown: tuple[tuple[float | None, ...], ...]


@dataclass(frozen=True)
class Series:
    """For charts. Their sizes are bounded, however long the run: see run/series.py."""

    timeline: TimelineSeries
    step_time: StepTimeSeries
    slowness: SlownessSeries


@dataclass(frozen=True)
class History:
    start_unix_s: float
    wall_s: float
    ledger_s: dict[str, float]  # in the order of CATEGORIES; sums to wall_s
    goodput: float
    world_size: int
    ranks_seen: int
    last_step: int
    lost_steps: int
    normal_step_s: float | None
    mtbf_s: float | None
    attempts: tuple[AttemptSummary, ...]
    failures: tuple[Failure, ...]
    checkpointing: Checkpointing | None
    slow_ranks: tuple[SlowRank, ...]  # the largest lag first
    slow_hosts: tuple[SlowHost, ...]
    pauses: Pauses | None
    corruption_suspects: tuple[Suspect, ...]
    notes: tuple[Note, ...]
    series: Series
