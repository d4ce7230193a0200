"""Finds the edges of training steps in an unedited job: just after each step's last optimizer step."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from mfu_audit.collect.identity import is_capturing_graph
from mfu_audit.collect.patching import observe, observed

# Calls that hold a whole update, also when an overflow makes them skip the optimizer inside.
SCALER_STEPS = ("torch.amp.grad_scaler:GradScaler.step",)
ENGINE_STEPS = (
    "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
    "megatron.core.optimizer.optimizer:ChainedOptimizer.step",
    "megatron.core.optimizer.optimizer:MixedPrecisionOptimizer.step",
    "megatron.core.optimizer.optimizer:FP32Optimizer.step",
)

PATIENCE = 10  # updates by another optimizer, after which the last one counts as retired


class StepCounter:
    """Turns updates into steps. The optimizer that appeared last is the one that ends a step."""

    def __init__(self) -> None:
        self.steps = 0
        self._known: set[Hashable] = set()
        self._last: Hashable = None
        self._since_edge: Counter[Hashable] = Counter()

    def ends_step(self, optimizer: Hashable) -> bool:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._last = optimizer
            if self.steps and not self._since_edge:
                return False  # the tail of a step that was counted before this optimizer was known
        self._since_edge[optimizer] += 1
        if optimizer == self._last:
            self.steps += 1
        elif self._since_edge[optimizer] > PATIENCE:
            self._last = optimizer
            self.steps += self._since_edge[optimizer]
        else:
            return False
        self._since_edge.clear()
        return True


def _key(optimizer: Any) -> Hashable:
    # Told apart by their weights: one object may step a group at a time, or be made anew each step.
    first = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
    return id(type(optimizer)), id(first)


class _StepFinder:
    def __init__(self, callback: Callable[[int], object]) -> None:
        self._callback = callback
        self._counter = StepCounter()
        self._thread: int | None = None
        self._is_updating = False
        self._watches_backward = False
        self._updated_in_backward = False

    def install(self) -> None:
        # Torch's own step hooks fire inside its "Optimizer.step" label, and twice for some subclasses.
        add_hooks = torch.optim.Optimizer.profile_hook_step
        torch.optim.Optimizer.profile_hook_step = staticmethod(  # type: ignore[method-assign, assignment]
            lambda step: observed(add_hooks(step), lambda self_, *_, **__: self._update(self_, _key))
        )
        for target in SCALER_STEPS:
            observe(target, lambda scaler, optimizer, *_, **__: self._update(optimizer, _key))
        for target in ENGINE_STEPS:
            observe(target, lambda engine, *_, **__: self._update(engine, id))

    def _update(
        self, optimizer: Any, key: Callable[[Any], Hashable]
    ) -> contextlib.AbstractContextManager[None] | None:
        if self._is_updating:
            return None
        if torch._C._current_graph_task_id() != -1:
            self._wait_for_backward()
            return None
        return self._outermost_update(key(optimizer))

    @contextlib.contextmanager
    def _outermost_update(self, key: Hashable) -> Iterator[None]:
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False
        self._count(key)

    def _wait_for_backward(self) -> None:
        """Optimizers that run in gradient hooks are done when the backward pass is."""
        self._updated_in_backward = True
        if not self._watches_backward:
            self._watches_backward = True
            self._counter.steps += 1  # this pass began unobserved
            self._counter.ends_step("backward")
            observe("torch.autograd:backward", lambda *_, **__: self._backward())

    @contextlib.contextmanager
    def _backward(self) -> Iterator[None]:
        is_outermost = torch._C._current_graph_task_id() == -1
        if is_outermost:
            self._updated_in_backward = False
        yield
        if is_outermost and self._updated_in_backward:
            self._count("backward")

    def _count(self, key: Hashable) -> None:
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident() or is_capturing_graph():
            return
        if self._counter.ends_step(key):
            self._callback(self._counter.steps)


def after_each_step(callback: Callable[[int], object]) -> None:
    """Call `callback(steps finished)` at each step edge, always on one thread, outside any torch label.

    Call this as soon as torch is imported. The count skips ahead when an edge was missed.
    """
    _StepFinder(callback).install()
