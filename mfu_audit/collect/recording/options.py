"""What to record. Checked before the job starts, and plain enough to travel to it as JSON."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEFAULT_OUT = "traces"
DEFAULT_SKIP = 5
DEFAULT_STEPS = 1
MAX_RANK = 1_000_000

PathLike = str | os.PathLike[str]


class OptionError(ValueError):
    """The message names the option by its flag."""


@dataclass(frozen=True)
class Options:
    out: str
    skip: int
    steps: int
    ranks: list[int] | None
    trigger: str | None
    model_flops: float | None
    model_config: dict[str, Any] | None
    tokens: int | None
    seq_len: int | None


def check_options(
    *,
    out: PathLike,
    skip: int,
    steps: int,
    ranks: str | Iterable[int] | None,
    trigger: PathLike | None,
    model_flops: float | None,
    model_config: PathLike | Mapping[str, Any] | None,
    tokens: int | None,
    seq_len: int | None,
) -> Options:
    if skip < 0:
        raise OptionError(f"--skip {skip}: must be 0 or more")
    sizes = {"--steps": steps, "--model-flops": model_flops, "--tokens": tokens, "--seq-len": seq_len}
    for flag, size in sizes.items():
        if size is not None and not 0 < size < math.inf:
            raise OptionError(f"{flag} {size}: must be a positive number")
    if model_flops is not None and model_config is not None:
        raise OptionError("give --model-flops or --model-config, not both")
    if len({model_config is None, tokens is None, seq_len is None}) > 1:
        raise OptionError("--model-config, --tokens and --seq-len go together")
    return Options(
        out=str(Path(out).expanduser().absolute()),  # the job may change its directory
        skip=int(skip),
        steps=int(steps),
        ranks=None if ranks is None else _ranks(ranks),
        trigger=None if trigger is None else str(Path(trigger).expanduser().absolute()),
        model_flops=None if model_flops is None else float(model_flops),
        model_config=None if model_config is None else _model_config(model_config),
        tokens=None if tokens is None else int(tokens),
        seq_len=None if seq_len is None else int(seq_len),
    )


def _ranks(given: str | Iterable[int]) -> list[int]:
    text = given if isinstance(given, str) else ",".join(map(str, given))
    ranks: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_RANK:
            raise OptionError(f"--ranks {text}: expected ranks and ranges, such as 0,8-15")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ranks)


def _model_config(given: PathLike | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        config = json.loads(json.dumps(dict(given), default=str))
    else:
        path = Path(given) / "config.json" if Path(given).is_dir() else Path(given)
        try:
            config = json.loads(path.read_bytes())
        except OSError as error:
            raise OptionError(f"{path}: cannot read: {error.strerror}") from error
        except ValueError as error:
            raise OptionError(f"{path}: is not JSON: {error}") from error
        if not isinstance(config, dict):
            raise OptionError(f"{path}: is not a model's config.json")
    return _shareable(config)


def _shareable(config: dict[str, Any]) -> dict[str, Any]:
    """Traces get passed around, so drop credentials and paths, and numbers that JSON does not have."""
    return {
        key: _shareable(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and re.search("token|secret|password|key|path", key, re.IGNORECASE))
        and not re.search(r"\b(NaN|Infinity)\b", "" if isinstance(value, dict) else json.dumps(value))
    }
