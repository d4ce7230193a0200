"""The lines of a step log. docs/step-log.md describes them; collect/watch writes them."""

import msgspec

VERSION = 1

Setting = str | int | float | bool | None
# The step's number in this process, its end, its duration, and its time outside collective waits.
StepRow = tuple[int, int, int, int]


class Record(msgspec.Struct, tag_field="event", tag=str.lower, gc=False, frozen=True):
    pass


class Start(Record, frozen=True):
    """The first line of a rank's log."""

    version: int
    time_us: int
    host: str
    pid: int
    rank: int
    world_size: int
    local_rank: int = 0
    timeout_s: float | None = None
    settings: dict[str, Setting] = {}


class Resume(Record, frozen=True):
    """The optimizer's own count of the steps taken before this process."""

    steps_before: int


class Grad(Record, frozen=True):
    step: int
    norm: float | None  # None is NaN or infinity
    digest: str | None = None
    loss_scaled: bool = False


class Save(Record, frozen=True):
    """Written when the call returns. A background save is complete only once its `Saved` follows."""

    step: int
    time_us: int
    stall_us: int
    path: str | None = None
    background: bool = False
    ok: bool = True


class Saved(Record, frozen=True):
    step: int
    time_us: int
    path: str | None = None
    ok: bool = True


class Load(Record, frozen=True):
    """Read before the first step."""

    path: str


class End(Record, frozen=True):
    time_us: int
    error: str | None = None
    message: str = ""
    code: int | None = None


class Launch(Record, frozen=True):
    """The first line of the log of a launcher: `watch` itself, or torchrun's agent."""

    version: int
    time_us: int
    host: str
    pid: int


class Exit(Record, frozen=True):
    """How a launcher saw its child end."""

    time_us: int
    start_us: int
    pid: int
    code: int | None  # minus the signal's number; None if the launcher had to stop the child
    rank: int | None = None
    world_size: int | None = None
    signal: str | None = None  # what the launcher itself was sent
    oom_kill: bool | None = None


Event = Start | Resume | Grad | Save | Saved | Load | End | Launch | Exit
