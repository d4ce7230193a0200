"""Finds where the training thread, or its CUDA stream, waits for other ranks."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from mfu_audit.collect.calls import observe_collective_waits
from mfu_audit.collect.patching import observe, observed
from mfu_audit.collect.watch.timing import StepTimer

_TENSOR_WAITS = (
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.trigger_wait",
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.wait",
)
# On CUDA, FSDP waits for its side streams, and NCCL runs a blocking collective on the caller's stream.
_CUDA_WAITS = (
    "torch.cuda.streams:Stream.wait_event",
    *(
        f"torch.distributed:ProcessGroup.{name}"
        for name in (
            "allreduce",
            "allgather",
            "all_gather_single",
            "_allgather_base",
            "reduce_scatter",
            "reduce_scatter_single",
            "_reduce_scatter_base",
            "alltoall",
            "alltoall_base",
            "all_to_all_single",
            "broadcast",
            "reduce",
            "barrier",
        )
    ),
)


def as_hook(callback: Callable[..., None]) -> Callable[..., None]:
    """`callback` for autograd to call: its errors do no harm, and torch.compile leaves it alone."""
    return observed(_nothing, callback)


def _nothing(*_: Any) -> None:
    pass


class Waits:
    def __init__(self) -> None:
        self._timer: StepTimer | None = None
        self._begin_reduction = as_hook(self._begin)
        self._end_reduction = as_hook(self._end)

    def start(self, timer: StepTimer, on_cuda: bool) -> None:
        self._timer = timer
        observe_collective_waits(self.around_wait)
        for target in _TENSOR_WAITS + (_CUDA_WAITS if on_cuda else ()):
            observe(target, self.around_wait)

    def around_wait(self, *_: Any, **__: Any) -> StepTimer | None:
        """Other threads, such as that of an asynchronous save, wait without holding training up."""
        timer = self._timer
        if timer and (threading.get_ident() == timer.thread or torch._C._current_graph_task_id() != -1):
            return timer
        return None

    def add_ddp(self, parameters: list[torch.Tensor]) -> None:
        """DDP waits in C++, in a callback that ends the backward pass. Ours go before and after it.

        Any parameter's hook runs before DDP queues its callback. The first and the last are hooked,
        since one may be unused, or lie in another pass under reentrant checkpointing.
        """
        hook = as_hook(lambda _: self._queue(self._begin_reduction))
        for parameter in parameters[:1] + parameters[1:][-1:]:
            parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _begin(self) -> None:
        if self._timer:
            self._queue(self._end_reduction)  # queued by a callback, so it runs after all the others
            self._timer.__enter__()

    def _end(self) -> None:
        if self._timer:
            self._timer.__exit__()

    def _queue(self, callback: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
