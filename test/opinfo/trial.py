"""Try some samples of one case on one route."""

import dataclasses
import functools
import warnings

import torch
from harness import in_float64
from torch._dynamo.exc import Unsupported, UserError
from torch.utils._pytree import tree_leaves

from opinfo import judge, routes

PASSED, WRONG, ERROR, CRASHED, TIMED_OUT = "passed", "wrong", "error", "crashed", "timed out"
NO_EAGER = "fails in eager"


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""
    compared: str = ""  # "values", "distribution" or "form"
    kernels: tuple = ()  # these two are of the whole graph that the sample was in
    library_calls: tuple = ()


def attempt(route, case, samples):
    """Return an outcome for each sample. They share a graph, so an error is that of them all."""
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        try:
            expected = [_Expected(case, sample) for sample in samples]
        except Exception as error:
            return [Outcome(NO_EAGER, _describe(error))] * len(samples)
        calls = judge.DRAWS if any(each.is_random for each in expected) else 1
        try:
            try:
                draws, work = _compiled_draws(route, case, samples, calls, fullgraph=True)
            except (Unsupported, UserError):  # Dynamo's, before any backend is asked
                if len(samples) > 1:
                    raise
                draws, work = _compiled_draws(route, case, samples, calls, fullgraph=False)
        except Exception as error:
            return [Outcome(ERROR, _describe(error))] * len(samples)
        faults = [each.fault(own) for each, *own in zip(expected, *draws, strict=True)]
    ran = tuple(sorted(work.kernels)), tuple(sorted(work.library_calls))
    return [
        Outcome(WRONG if fault else PASSED, fault or "", each.compared, *ran)
        for each, fault in zip(expected, faults, strict=True)
    ]


def _compiled_draws(route, case, samples, calls, *, fullgraph):
    with routes.watching() as work:
        compiled = routes.compile_on(
            route, _calling(case.op), fullgraph=fullgraph, dynamic=case.dynamic
        )
        torch.manual_seed(1)
        draws = [_leaves(compiled, samples) for _ in range(calls)]
    return draws, work


def _calling(op):
    return lambda calls: [op(*args, **kwargs) for args, kwargs in calls]


def _leaves(function, samples, prepare=lambda inputs: inputs):
    """For each sample: the results, the inputs as the op left them, and their gradients."""
    calls = [prepare(sample.inputs()) for sample in samples]
    pairs = zip(function(calls), calls, strict=True)
    pairs = [
        (tree_leaves(out), list(filter(torch.is_tensor, tree_leaves(ins)))) for out, ins in pairs
    ]
    _backward([results for results, _ in pairs])
    leaves = [[*results, *inputs, *map(_gradient, inputs)] for results, inputs in pairs]
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return leaves


def _backward(results_of_samples):
    """Give each result a gradient that every dtype holds exactly, and that no seed changes."""
    results, gradients = [], []
    for leaves in results_of_samples:
        generator = torch.Generator().manual_seed(0)
        for leaf in leaves:
            if torch.is_tensor(leaf) and leaf.requires_grad:
                results.append(leaf)
                gradients.append(
                    (torch.randint(-16, 17, leaf.shape, generator=generator) / 16).to(leaf)
                )
    if results:
        torch.autograd.backward(results, gradients)


def _gradient(tensor):
    """Autograd may give None or zeros for an input that does not matter."""
    if not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


class _Expected:
    """What eager gives for a sample."""

    def __init__(self, case, sample):
        self._case = case
        self._run = functools.partial(_leaves, _calling(case.op), [sample])
        torch.manual_seed(0)
        state = _generator_state(case.device)
        [self._eager] = self._run()
        # A sample is random if it draws from the generator: attention is so only with dropout.
        self.is_random = not torch.equal(state, _generator_state(case.device))
        self.compared = "distribution" if self.is_random else "values"
        if case.is_uninitialised:
            self.compared = "form"

    def fault(self, draws):
        if (fault := judge.wrong_form(draws[0], self._eager)) or self.compared == "form":
            return fault
        if self.is_random:
            torch.manual_seed(0)
            return judge.wrong_distribution(draws, [self._run()[0] for _ in draws])
        try:
            [references] = self._run(in_float64)
        except (RuntimeError, TypeError):  # it has no float64 kernel, or names a dtype itself
            references = self._eager
        elementwise = self._case.is_elementwise
        return judge.wrong_values(draws[0], self._eager, references, elementwise=elementwise)


def _generator_state(device):
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def _describe(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip()}"[:1500]
