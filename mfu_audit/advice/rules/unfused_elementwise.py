"""Each eager elementwise kernel reads and writes whole tensors. A fused chain of them does so once.

Fires when: on a GPU, torch's own elementwise and reduction kernels take 5% of the step, and outnumber the
matmuls, convolutions and attention calls.

The gain assumes: the speed-up that the cost model gives for fusing a mixed chain, and 30% to 90% of their
launches left. A kernel that stands alone between two matmuls has nothing to fuse with, and gains only at the
high end.
"""

import re

from mfu_audit.advice import assumptions
from mfu_audit.advice.action import Action, ActionKind
from mfu_audit.advice.context import RuleContext
from mfu_audit.advice.frameworks import Setting
from mfu_audit.advice.losses import in_details
from mfu_audit.advice.rule import NO_PAUSES, Proposal, Rule
from mfu_audit.advice.units import listing, ms, times
from mfu_audit.hardware.cost_model import (
    Range,
    fusion_speedup,
)
from mfu_audit.ledger.rank_sums import CHAINED_NS
from mfu_audit.model import Cause
from mfu_audit.rank.features import Feature
from mfu_audit.rank.host import HostActivity
from mfu_audit.rank.patterns import BUCKET_COPY
from mfu_audit.rank.work import UNFUSED_ATTENTION
from mfu_audit.replay.edits import Speedup

_EAGER_KERNEL = re.compile(r"elementwise_kernel|reduce_kernel|CatArray")


def detect(context: RuleContext) -> Proposal | None:
    ops = context.ops(
        lambda op: (
            op.kind in ("elementwise", "reduction")
            and _EAGER_KERNEL.search(op.kernel)
            and op.phase not in ("optimizer", "loader")
            and op.tag != UNFUSED_ATTENTION
            and op.name != BUCKET_COPY
        )
    )
    time_ns, calls = context.op_ns(ops), context.calls(ops)
    heavy_calls = context.calls(context.ops(lambda op: op.is_heavy))
    if not context.is_gpu or not context.matters(time_ns, 0.05) or calls <= heavy_calls:
        return None
    by_name = {
        name: context.op_ns(op for op in ops if op.name == name)
        for name in dict.fromkeys(op.name for op in ops)
    }
    most = [f"{name} ({ms(by_name[name])})" for name in sorted(by_name, key=lambda name: -by_name[name])[:3]]
    actions: tuple[Action, ...] = ()
    if Feature.COMPILED in context.features or context.is_on(Setting.COMPILE):
        fix = (
            "The job uses torch.compile, but these kernels are not fused. Use its default backend, inductor, and "
            "extend it to them; TORCH_LOGS=graph_breaks shows what it skips."
        )
    else:
        fix = context.fix("Wrap the model, or each of its blocks, in torch.compile.", Setting.COMPILE)
        actions = (Action(ActionKind.COMPILE),)
    chained = {op: float(context.totals.ops[op][CHAINED_NS]) / max(1.0, context.op_ns([op])) for op in ops}
    slowest, likely, fastest = fusion_speedup("any")
    # At best, a lone kernel becomes a part of the matmul before it.
    left = {
        op: Range(1 / fastest, 1 - share * (1 - 1 / likely), 1 - share * (1 - 1 / max(1.0, slowest)))
        for op, share in chained.items()
    }
    launches = min(
        1.0,
        sum(chained[op] * context.calls([op]) for op in ops)
        / max(1.0, context.job.mean(lambda s: s.launches)),
    )
    host_left = Range(*(1 - launches * (1 - share) for share in assumptions.FUSED_LAUNCHES_LEFT))
    launching_ns = launches * float(context.host_ns(HostActivity.python, HostActivity.launch).mean())
    return Proposal(
        title=f"{times(calls, 'unfused elementwise kernel')} take {ms(time_ns)} per step",
        evidence=f"Most of that goes to {listing(most)}. The gain also counts fewer launches. Launching "
        f"the kernels that can be fused takes the host about {ms(launching_ns)} with the profiler on.",
        fix=fix,
        price="compiling takes time, and again for each new shape. Rounding differs slightly.",
        lost_ns=time_ns,
        edit=(Speedup(ops=left, host=dict.fromkeys((HostActivity.python, HostActivity.launch), host_left)),),
        actions=actions,
        assume_fixed=NO_PAUSES,
        place=context.place_of(ops),
    )


RULE = Rule(
    "unfused-elementwise",
    Cause.compute_efficiency,
    detect,
    in_details(Cause.compute_efficiency, "elementwise", "reduction"),
)
