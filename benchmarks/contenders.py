"""The ways to get a workload's value and gradient. Each maps (loss, params) to a function of a batch."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from benchmarks import changing_workloads, hard_workloads, libraries, more_workloads, rough_workloads, workloads
from benchmarks.timing import Subject

GROUPS = (
    workloads.GROUPS
    | more_workloads.GROUPS
    | hard_workloads.GROUPS
    | rough_workloads.GROUPS
    | changing_workloads.GROUPS
)
WORKLOADS = {workload.__name__: workload for group in GROUPS.values() for workload in group}
READS_VALUES = {workload.__name__ for workload in GROUPS["dynamic"] + more_workloads.READS_VALUES}
READS_VALUES.add(changing_workloads.filtered.__name__)
BEYOND_JAX = READS_VALUES | {workload.__name__ for workload in rough_workloads.WRITES_IN_PLACE}


def _flat(value_and_grad, params):
    def step(*data):
        value, gradients = value_and_grad(params, *data)
        return value, *gradients

    return step


def _eager(loss, params):
    import autodiff as ad

    return _flat(ad.value_and_grad(loss), params)


def _jit(loss, params):
    import autodiff as ad

    return _flat(ad.jit(ad.value_and_grad(loss)), params)


def _tape(loss, params):
    import autodiff as ad

    variables = [ad.Variable(x) for x in params]

    def step(*data):
        with ad.GradientTape() as tape:
            value = loss(variables, *data)
        return value, *tape.gradient(value, variables)

    return step


def _torch(loss, params):
    import torch

    params = [x.requires_grad_() for x in params]

    def step(*data):
        value = loss(params, *data)
        return value, *torch.autograd.grad(value, params)

    return step


def _torch_compile(loss, params):
    import torch

    return _torch(torch.compile(loss), params)


def _jax(loss, params):
    import jax

    return _flat(jax.jit(jax.value_and_grad(loss)), params)


class Contender(NamedTuple):
    library: Callable[[str], libraries.Library]
    step: Callable[..., Any]
    cannot: Collection[str] = ()  # the workloads that it is unable to run


CONTENDERS = {
    "autodiff": Contender(libraries.autodiff, _eager),
    "ad.jit": Contender(libraries.autodiff, _jit, READS_VALUES),
    "tape": Contender(libraries.autodiff, _tape),
    "torch": Contender(libraries.pytorch, _torch),
    "torch.compile": Contender(libraries.pytorch, _torch_compile),
    "jax.jit": Contender(libraries.jax, _jax, BEYOND_JAX),
}


def subject(workload: str, contender: str, scale: int = 1, device: str = "cpu") -> Subject:
    """One workload as one contender runs it."""
    library = CONTENDERS[contender].library(device)
    loss, params, batches = WORKLOADS[workload](library.names, scale)
    step = CONTENDERS[contender].step(loss, library.tensors(params))
    return library.subject(step, [library.tensors(batch) for batch in batches])
