"""The ways in which an entry is tried. A mode yields trials: a function to run on both devices, and its arguments."""

import functools
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch._dynamo.utils import counters

from tools.sweep import exceptions, samples
from tools.sweep.compare import Mismatch, compare
from tools.sweep.samples import call_of, map_tensors, tensors_in

STATUSES = ("crash", "wrong", "error", "fallback", "strides", "ok", "skipped")  # the worst first


@dataclass
class Trial:
    function: Callable
    call: tuple
    must_raise_alike: bool = False
    strides: bool = False
    on_device: Callable | None = None  # what the device runs, if not `function`
    control: Callable | None = None  # the same without Keel. If it fails too, the fault is PyTorch's


def _plain(entry):
    unique = exceptions.UNIQUE_PART.get(entry.name)
    if unique is None:
        return entry
    return lambda *args, **kwargs: unique(entry(*args, **kwargs), *args, **kwargs)


def forward(entry, pick, count):
    for sample in pick(count):
        yield Trial(_plain(entry), call_of(sample), strides=entry.name not in exceptions.UNIQUE_PART)


def noncontiguous(entry, pick, count):
    if not entry.name.startswith(("as_strided", "resize")):  # their results depend on the layout
        for sample in pick(count // 2):
            yield Trial(_plain(entry), map_tensors(samples.with_gaps, call_of(sample)))


def _pulled_back(results, leaves, create_graph):
    roots = [x.to_dense() for x in tensors_in(results) if x.requires_grad]
    if not roots or not leaves:
        return []
    generator = torch.Generator().manual_seed(0)
    # Eighths are exact in every dtype, so that the precise run gets the same numbers.
    parts = [torch.randint(-8, 9, (2, *x.shape), generator=generator) / 8 for x in roots]
    seeds = [(torch.complex(*p) if x.is_complex() else p[0]).to(x.dtype).to(x.device) for p, x in zip(parts, roots)]
    return torch.autograd.grad(roots, leaves, seeds, create_graph=create_graph, materialize_grads=True)


def gradients(entry, pick, count, order=1):
    if not entry.supports_autograd or (order > 1 and not entry.supports_gradgrad):
        return
    for sample in pick(count, requires_grad=True):

        def function(*args, **kwargs):
            leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
            results = sample.output_process_fn_grad(entry(*args, **kwargs))
            for more in reversed(range(order)):
                results = _pulled_back(results, leaves, bool(more))
            return results

        yield Trial(function, call_of(sample))


def _with_out(entry, make):
    def function(*args, **kwargs):
        results = entry(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            out = make(results)
        else:
            out = (list if isinstance(results, list) else tuple)(make(x) for x in results)
        returned = entry(*args, **kwargs, out=out)
        assert returned is None or all(a is b for a, b in zip(tensors_in(returned), tensors_in(out))), "not `out`"
        unique = exceptions.UNIQUE_PART.get(entry.name)
        return unique(out, *args, **kwargs) if unique else out

    return function


def out(entry, pick, count):
    makers = [lambda x: x.new_zeros((*x.shape, 2))[..., 1], lambda x: x.new_empty(0)]
    for i, sample in enumerate(pick(max(count // 2, 2)) if entry.supports_out else ()):
        for make in makers if i == 0 else [makers[i % 2]]:
            yield Trial(_with_out(entry, make), call_of(sample))


def inplace(entry, pick, count):
    def function(*args, **kwargs):
        assert entry.inplace_variant(*args, **kwargs) is args[0], "the result is not the first argument"
        return args[0]

    for sample in pick(count // 2) if entry.inplace_variant else ():
        yield Trial(function, call_of(sample), must_raise_alike=True)


def errors(entry, pick, count):
    for error in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        yield Trial(entry, call_of(error.sample_input), must_raise_alike=True)
    for sample in pick(1) if entry.supports_out else ():
        narrow = _with_out(entry, lambda x: torch.zeros_like(x, dtype=torch.int64))
        yield Trial(narrow, call_of(sample), must_raise_alike=True)


def _cloned(x):
    """As `map_tensors` would, but quick for Dynamo to trace."""
    if type(x) in (list, tuple):
        return type(x)([_cloned(each) for each in x])
    return x.clone() if isinstance(x, torch.Tensor) else x


def _compiled_trial(entry, sample, between_copies):
    """The results and their gradients. Copies before and after the op give fusion something to join it with."""
    call, unique = entry.op, exceptions.UNIQUE_PART.get(entry.name)

    def op(*args, **kwargs):
        return _cloned(call(*_cloned(args), **kwargs)) if between_copies else call(*args, **kwargs)

    def function(op, *args, **kwargs):
        results, leaves = op(*args, **kwargs), [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        gradients = _pulled_back(sample.output_process_fn_grad(results), leaves, False) if leaves else []
        return unique(results, *args, **kwargs) if unique else results, gradients

    def compiling(backend):
        def run(*args, **kwargs):
            torch.compiler.reset()
            counters.clear()
            whole = torch.compile(op, backend=backend)
            for _ in range(3):  # the last call is a replay
                results = function(whole, *args, **kwargs)
            if not counters["aot_autograd"]["ok"]:
                raise Mismatch("skipped", "Dynamo makes no graph of it")
            return results

        return run

    plain = functools.partial(function, op)
    return Trial(plain, call_of(sample), on_device=compiling("keel"), control=compiling("aot_eager"))


def compiled(entry, pick, count):
    differentiable = pick(count // 3, requires_grad=True) if entry.supports_autograd else []
    for sample in differentiable:
        yield _compiled_trial(entry, sample, between_copies=sample is differentiable[0])
    for i, sample in enumerate(pick(count // 3)):
        yield _compiled_trial(entry, sample, between_copies=bool(i % 2) == bool(differentiable))


def sparse(entry, pick, count, layout):
    """The other modes, for the samples in a sparse layout."""
    pick = functools.partial(pick, layout=layout)
    for mode in (forward, gradients, inplace):
        yield from mode(entry, pick, count)
    for sample in pick(2) if entry.supports_out else ():
        yield Trial(_with_out(entry, torch.zeros_like), call_of(sample))


MODES = {mode.__name__: mode for mode in (forward, gradients, out, inplace, noncontiguous, errors)}
LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}
MODES |= {name: functools.partial(sparse, layout=layout) for name, layout in LAYOUTS.items()}
USUAL = tuple(MODES)
MODES |= {"second": functools.partial(gradients, order=2), "compile": compiled}


def applies(mode, entry):
    return mode not in LAYOUTS or entry.supports_sparse_layout(LAYOUTS[mode])


def _first_line(error):
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"


def _on_device(entry, trial):
    args, kwargs = samples.copied(trial.call, "keel")
    if entry.name in exceptions.STAYS_ON_CPU:
        place = exceptions.STAYS_ON_CPU[entry.name]
        args = (*args[:place], *trial.call[0][place : place + 1], *args[place + 1 :])
    results = (trial.on_device or trial.function)(*args, **kwargs)
    for x in tensors_in(results):
        x.cpu()  # a fault in a kernel is raised by the read
    return results


def _attempt(entry, dtype, trial):
    """The trial's status; or it raises."""
    state = torch.get_rng_state()
    args, kwargs = samples.copied(trial.call, "cpu")
    try:
        want = trial.function(*args, **kwargs)
    except Exception as error:
        if not trial.must_raise_alike or "not implemented for" in str(error):
            return "skipped"
        try:
            _on_device(entry, trial)
        except type(error) as ours:
            if "fallback" in str(ours):
                raise
            return "ok"
        raise Mismatch("wrong", f"no exception, where the CPU raises {_first_line(error)}") from None

    @functools.cache
    def precise():
        args, kwargs = samples.copied(samples.widened(trial.call), "cpu")
        try:
            return trial.function(*args, **kwargs)
        except Exception:
            return None

    repeatable = torch.equal(state, torch.get_rng_state()) and entry.name not in exceptions.UNDEFINED_VALUES
    judge = functools.partial(
        compare, want=want, precise=precise, dtype=dtype, values=repeatable, strides=trial.strides
    )
    try:
        got = _on_device(entry, trial)
        placed = tensors_in(trial.call) or "device" in trial.call[1]
        if placed and entry.name != "to" and any(x.is_cpu for x in tensors_in(got)):
            raise Mismatch("wrong", "a result is on the CPU")
        judge(got)
    except Exception as ours:
        is_skipped = isinstance(ours, Mismatch) and ours.status == "skipped"
        if trial.control and not is_skipped and (error := _failure_of_control(trial, judge)):
            raise Mismatch("skipped", f"PyTorch fails without Keel too: {_first_line(error)[:200]}") from None
        raise
    return "ok"


def _failure_of_control(trial, judge):
    args, kwargs = samples.copied(trial.call, "cpu")
    try:
        judge(trial.control(*args, **kwargs))
    except Exception as error:
        return error
    return None


def check(name, dtype, mode, count=6, seed=0, verbose=False):
    """The worst status among an entry's trials, and what went wrong."""
    entry, dtype = samples.entries()[name], getattr(torch, dtype)

    def pick(count, requires_grad=False, layout=torch.strided):
        if requires_grad and not (dtype.is_floating_point or dtype.is_complex):
            return []
        return samples.varied(entry, dtype, max(count, 1), seed, requires_grad, layout)

    outcomes = [("skipped", "")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "torch.compile: Keel runs a graph without fusion")
        for trial in MODES[mode](entry, pick, count):
            try:
                found = (_attempt(entry, dtype, trial), "")
            except Mismatch as mismatch:
                found = (mismatch.status, f"{mismatch} <- {samples.describe(trial.call)}")
            except Exception as error:
                if verbose:
                    traceback.print_exc()
                if "fallback" in str(error):
                    found = ("fallback", str(error).partition(", and the CPU")[0].splitlines()[0])
                else:
                    found = ("error", f"{_first_line(error)[:200]} <- {samples.describe(trial.call)}")
            outcomes.append(found)
    status, detail = min(outcomes, key=lambda each: STATUSES.index(each[0]))
    return status, detail or next((f"left out: {why}" for _, why in outcomes if why), "")
