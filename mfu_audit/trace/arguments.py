"""Turns the loosely typed `args` of an event into typed values."""

import math
import re
from typing import Any

import msgspec

from mfu_audit.trace.columns import CommArgs, Group, Inputs, StreamWait
from mfu_audit.trace.schema import Args, GroupConfig

# Every release spells dtypes its own way: "c10::BFloat16", "BFloat16", "long int", "Long".
_DTYPES = {
    "float": "fp32",
    "double": "fp64",
    "half": "fp16",
    "bfloat16": "bf16",
    "long": "int64",
    "long int": "int64",
    "long long": "int64",
    "int": "int32",
    "short": "int16",
    "short int": "int16",
    "char": "int8",
    "signed char": "int8",
    "byte": "uint8",
    "unsigned char": "uint8",
    "bool": "bool",
}
_MAX_ELEMENTS = 1 << 52
_MAX_GROUP = 1 << 20


def dtype_name(spelling: object) -> str:
    """A short name such as bf16; empty for whatever is not a tensor's dtype."""
    name = str(spelling).lower().rpartition("::")[2]
    if name.startswith(("float8", "float4")):
        return f"fp{name[5]}"
    return _DTYPES.get(name, "")


def dtype_bytes(dtype: str) -> int:
    """0 where the dtype is unknown."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits.group()) // 8) if bits else int(dtype == "bool")


def parse_inputs(dims: bytes, types: bytes, values: bytes) -> Inputs:
    return Inputs(
        tuple(_dims(entry) for entry in _items(dims)),
        tuple(dtype_name(entry) for entry in _items(types)),
        tuple(str(entry) for entry in _items(values)),
    )


def _items(text: bytes) -> list[Any]:
    items = msgspec.json.decode(text)
    return items if isinstance(items, list) else []


def _dims(entry: object) -> tuple[int, ...]:
    if not isinstance(entry, list):
        return ()
    if entry and all(isinstance(size, list) for size in entry):
        entry = [sum(math.prod(_dims(tensor)) for tensor in entry)]
    if all(isinstance(size, int) and size >= 0 for size in entry) and math.prod(entry) < _MAX_ELEMENTS:
        return tuple(entry)
    return ()


def _whole(value: object) -> int:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,15}", str(value)) else -1


def _ranks(listed: object) -> tuple[int, ...]:
    """Past 30 ranks torch writes "[0, 1, ..., 127]", which is filled in where the stride is even."""
    ranks = [int(rank) for rank in re.findall(r"[0-9]{1,7}", str(listed or ""))]
    if "..." not in str(listed):
        return tuple(ranks)
    if len(ranks) < 3 or ranks[1] <= ranks[0]:
        return ()
    filled = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    is_even = list(filled[: len(ranks) - 1]) == ranks[:-1] and ranks[-1] in filled
    return tuple(filled) if is_even and len(filled) <= _MAX_GROUP else ()


def _group(name: object, description: object, ranks: tuple[int, ...], size: object) -> Group:
    described = "" if description in (None, "undefined") else str(description)
    return Group("" if name is None else str(name), described, ranks, max(_whole(size), len(ranks)))


def parse_group(config: GroupConfig, world_size: int | None) -> Group:
    ranks = _ranks(config.ranks)
    # An empty list stands for the whole world.
    if not ranks and world_size and config.pg_size in (None, world_size) and world_size <= _MAX_GROUP:
        ranks = tuple(range(world_size))
    return _group(config.pg_name, config.pg_desc, ranks, config.pg_size)


def parse_comm(args: Args, groups: dict[str, Group]) -> CommArgs:
    """`groups` remembers the groups parsed so far, since a trace repeats a few of them many times."""
    key = f"{args.group_name} {args.group_ranks} {args.group_size}"
    if key not in groups:
        ranks = _ranks(args.group_ranks)
        groups[key] = _group(args.group_name, args.group_description, ranks, args.group_size)
    operation = str(args.collective)
    peer = args.destination if operation == "send" else args.source
    elements = max(_whole(args.in_elements), _whole(args.out_elements))
    return CommArgs(operation, elements, dtype_name(args.dtype), groups[key], _whole(peer), _whole(args.seq))


def parse_stream_wait(args: Args) -> StreamWait:
    return StreamWait(
        args.correlation, _whole(args.record_correlation), str(args.stream), str(args.wait_on_stream)
    )
