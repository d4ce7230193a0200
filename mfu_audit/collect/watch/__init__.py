"""The always-on step log. This module is the hook that every Python process of a watched job loads."""

import os
from types import ModuleType
from typing import Any

from mfu_audit.collect.hooks import post_note
from mfu_audit.collect.imports import after_import
from mfu_audit.collect.watch.logfile import WallClock


def install(settings: dict[str, Any]) -> None:
    wall = WallClock()
    if os.getppid() == settings["watch_pid"]:
        post_note("command", pid=os.getpid())

    def watch(torch: ModuleType) -> None:
        from mfu_audit.collect.watch.watcher import Watcher

        Watcher(settings["folder"], settings["norm_every"], settings["fingerprint"], wall).install()

    after_import("torch", watch)
