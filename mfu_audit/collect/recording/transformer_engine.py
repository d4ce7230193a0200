"""Transformer Engine's GEMMs bypass aten, so a plain trace has no shapes for them."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mfu_audit.collect.patching import observe
from mfu_audit.collect.recording import labels
from mfu_audit.collect.recording.facts import DTYPE_NAMES

MODULE = "transformer_engine.pytorch.cpp_extensions.gemm"


def install() -> None:
    observe(f"{MODULE}:general_gemm", lambda A, B, *_, **options: _label([A], [B], options), labels.CAPTURING)
    observe(
        f"{MODULE}:general_grouped_gemm", lambda A, B, *_, **options: _label(A, B, options), labels.CAPTURING
    )


def _label(
    a: Sequence[Any], b: Sequence[Any], options: dict[str, Any]
) -> AbstractContextManager[None] | None:
    if not a:
        return None
    layout = options.get("layout", "TN")
    shapes = [_shape(one_a, one_b, layout) for one_a, one_b in zip(a, b, strict=True)]
    if len(shapes) > 1 and layout[1] == "T":  # in a weight gradient, the groups differ in K
        shapes = [(k, n, m) for m, n, k in shapes]
    _, n, k = max(shapes)  # an expert with no tokens may have an empty tensor
    return labels.label(f"matmul {sum(m for m, _, _ in shapes)} {n} {k} {_dtype(a[0])}")


def _shape(a: Any, b: Any, layout: str) -> tuple[int, int, int]:
    """M, N, K. As in cuBLAS the operands are swapped: the result is op(B) @ op(A)."""
    (a_rows, a_columns), (b_rows, b_columns) = _matrix(a), _matrix(b)
    n, k = (a_rows, a_columns) if layout[0] == "T" else (a_columns, a_rows)
    return b_columns if layout[1] == "T" else b_rows, n, k


def _matrix(tensor: Any) -> tuple[int, int]:
    *leading, columns = tensor.size()
    return math.prod(leading), columns


def _dtype(tensor: Any) -> str:
    kind = type(tensor).__name__  # a quantized tensor's `dtype` is the one that it stands in for
    if "Float8" in kind or "FP8" in kind:
        return "fp8"
    return "fp4" if "FP4" in kind else DTYPE_NAMES.get(tensor.dtype, "unknown")
