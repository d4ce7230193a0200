"""Work that only its neighbours identify: unfused attention, and gradient reductions made too often."""

import re

import numpy as np

from mfu_audit.ledger import kinds
from mfu_audit.ledger.tree import Tree
from mfu_audit.ledger.work import REPEATED, UNFUSED_ATTENTION, Op, Work
from mfu_audit.model import Ints

_BATCHED = ("aten::bmm", "aten::baddbmm")
_CAUSAL_SOFTMAX = re.compile(r"upper_?triang|causal", re.IGNORECASE)
_MAX_ROWS_BETWEEN = 120


def unfused_attention(tree: Tree, work: Work, call: Ints) -> dict[int, Op]:
    """A softmax between two batched matmuls is attention; so are all matmuls of those sizes."""
    heavy = np.flatnonzero(work.where([op.is_heavy for op in work.ops]))
    batched = work.where([op.name in _BATCHED for op in work.ops])
    softmax = np.flatnonzero(work.where([op.kind == "softmax" for op in work.ops]))
    if not batched.any() or not len(softmax):
        return {}
    trace = tree.trace
    masks = {trace.input_table[i].dim(0)[-2:] for i in trace.inputs[tree.named("^aten::tri[lu]_?$")[:-1]]}
    is_causal: dict[tuple[int, ...], bool] = {}
    changes: dict[int, Op] = {}
    for row, following in zip(softmax.tolist(), np.searchsorted(heavy, softmax).tolist(), strict=True):
        if not 0 < following < len(heavy):
            continue
        before, after = int(heavy[following - 1]), int(heavy[following])
        if not (batched[before] and batched[after]) or after - before > _MAX_ROWS_BETWEEN:
            continue
        scores, values, between = (work.ops[work.op[at]] for at in (before, after, row))
        if scores.cost.gemm and values.cost.gemm and (between.phase != "backward" or between.recomputed):
            if scores.cost.gemm[:3] != (*values.cost.gemm[:2], values.cost.gemm.k):
                continue
            causal = bool(_CAUSAL_SOFTMAX.search(between.kernel)) or scores.cost.gemm[1:3] in masks
            is_causal[_family(scores)] = is_causal[_family(values)] = causal
        for at in [*range(before + 1, after), *_rows_of_call(call, before), *_rows_of_call(call, after)]:
            op = work.ops[work.op[at]]
            if op.is_compute:
                changes[at] = op._replace(tag=UNFUSED_ATTENTION, kind="attention" if op.is_heavy else op.kind)
    for number, op in enumerate(work.ops):
        if op.name in _BATCHED and _family(op) in is_causal and op.cost.flops is not None:
            causal = is_causal[_family(op)]
            cost = op.cost._replace(flops=op.cost.flops / (1 + causal), is_upper_bound=not causal)
            attention = op._replace(kind="attention", cost=cost, tag=UNFUSED_ATTENTION)
            changes |= dict.fromkeys(np.flatnonzero(work.op == number).tolist(), attention)
    return changes


def _family(op: Op) -> tuple[int, ...]:
    return (op.cost.gemm.batch, *sorted(op.cost.gemm[1:])) if op.cost.gemm else ()


def _rows_of_call(call: Ints, row: int) -> list[int]:
    return [at for at in range(max(0, row - 4), min(len(call), row + 5)) if call[at] == call[row]]


def repeated_reductions(work: Work) -> dict[int, Op]:
    """All-reduces of gradients after which another forward pass runs before the optimizer does."""
    is_reduction = [
        (op.kind, op.name, op.cost.shape, op.phase) == (kinds.COMMUNICATION, "all_reduce", "DP", "backward")
        for op in work.ops
    ]
    reductions = np.flatnonzero(work.where(is_reduction))
    forward = np.flatnonzero(work.where([op.is_heavy and op.phase == "forward" for op in work.ops]))
    optimizer = np.flatnonzero(work.where([op.is_compute and op.phase == "optimizer" for op in work.ops]))
    next_forward = np.r_[forward, len(work.op)][np.searchsorted(forward, reductions)]
    next_optimizer = np.r_[optimizer, -1][np.searchsorted(optimizer, reductions)]
    repeated = reductions[next_forward < next_optimizer].tolist()
    return {row: work.ops[work.op[row]]._replace(tag=REPEATED) for row in repeated}
