"""Finds the trace files under a path, in the layouts that torch and the frameworks write."""

import os
import re
from collections import defaultdict
from pathlib import Path

from mfu_audit.errors import AuditError
from mfu_audit.model import Note
from mfu_audit.trace import side_file

_LIGHTNING_RUN = re.compile(r"version_(\d+)")


def find_traces(path: Path) -> tuple[list[Path], list[Note]]:
    """Candidate files, in a fixed order. Only reading them tells a trace from other JSON."""
    if not path.exists():
        raise AuditError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path], []
    files = sorted(_walk(path))
    if not files:
        raise AuditError(f"{path}: no trace here (looked for *.json and *.json.gz, in subfolders too)")
    runs = _runs(path, files)
    if not runs:
        return files, []
    newest = max(runs)
    if len(runs) == 1:
        return runs[newest], []
    message = (
        f"{path} holds {len(runs)} launches; this is the newest, {newest[1].relative_to(path)}. "
        "Give a subfolder to read another."
    )
    return runs[newest], [Note("newest-launch", message)]


def _walk(root: Path) -> list[Path]:
    found: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
        found += [Path(folder, name) for name in names if _may_be_trace(name.lower())]
    return [path for path in found if path.is_file() or not path.exists()]


def _may_be_trace(name: str) -> bool:
    is_json = name.endswith((".json", ".json.gz", ".trace.gz"))
    return is_json and not name.startswith(".") and not name.endswith(side_file.SUFFIX)


def _runs(root: Path, files: list[Path]) -> dict[tuple[float, Path], list[Path]]:
    """The launches of our collector or of Lightning directly under one folder, keyed by their age."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    runs: dict[tuple[float, Path], list[Path]] = {}
    for folder, inside in by_folder.items():
        collected = next((file for file in inside if side_file.side_path(file).is_file()), None)
        if collected and folder == root:
            return {(0.0, root): inside}
        if collected:
            runs[side_file.read_side_file(collected).launched_unix_s or 0.0, folder] = inside
        elif (run := _LIGHTNING_RUN.fullmatch(folder.name)) and any(".trace." in f.name for f in inside):
            runs[float(run.group(1)), folder] = inside
    has_own_traces = any("trace" in file.name.lower() for file in by_folder.get(root, []))
    return runs if len({folder.parent for _, folder in runs}) == 1 and not has_own_traces else {}
