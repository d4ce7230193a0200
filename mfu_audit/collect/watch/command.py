"""Runs a command under watch, and logs how it ended."""

import os
from collections.abc import Sequence
from pathlib import Path

from mfu_audit.collect import launch
from mfu_audit.collect.safety import harmless
from mfu_audit.collect.watch.launchers import LauncherLog
from mfu_audit.collect.watch.logfile import WallClock


def run_watched(command: Sequence[str], folder: Path, norm_every: int, fingerprint: bool) -> launch.Outcome:
    settings = {
        "folder": str(folder.absolute()),
        "norm_every": norm_every,
        "fingerprint": fingerprint,
        "watch_pid": os.getpid(),
    }
    log = LauncherLog(str(folder), WallClock())
    log.children_start()
    outcome = launch.run(command, "mfu_audit.collect.watch", settings)
    with harmless("log the command's end"):
        pid = next((note["pid"] for note in outcome.noted("command")), 0)
        log.child_ended(pid, outcome.returncode)
    return outcome
