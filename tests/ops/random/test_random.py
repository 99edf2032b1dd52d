import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions

from harness import run_planner
from torch_keel import lang as k
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.random import philox

COUNT = 20_000


def distance(a, b):
    """Kolmogorov and Smirnov's, between two samples."""
    a, b = a.double().flatten().sort().values, b.double().flatten().sort().values
    both = torch.cat([a, b])
    shares = [torch.searchsorted(x, both, right=True) / len(x) for x in (a, b)]
    return (shares[0] - shares[1]).abs().max()


def _block(key, counter, draw, stream):
    return tuple(philox.block(k.cast(key, k.u64), counter, draw, stream))


def test_philox_gives_the_published_answer():
    def planner(plan, *inputs):
        outputs = [plan.empty([1], k.int64) for _ in range(4)]
        elementwise(plan, _block, outputs, inputs)
        return outputs

    inputs = [0x299F31D0A4093822, 0x85A308D3243F6A88 - 2**64, 0x13198A2E, 0x03707344]
    words = run_planner(planner, *(torch.tensor([x]) for x in inputs))
    assert [x.item() for x in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


SAMPLERS = {
    "uniform": lambda x: x.uniform_(-2, 5),
    "normal": lambda x: x.normal_(1, 3),
    "complex normal": lambda x: torch.randn_like(x, dtype=torch.complex64).abs(),
    "normal of tensors": lambda x: torch.normal(x + 1, x + 2),
    "log_normal": lambda x: x.log_normal_(),
    "exponential": lambda x: x.exponential_(3),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "bernoulli of a tensor": lambda x: torch.bernoulli(x + 0.8),
    "randint": lambda x: torch.randint_like(x, -3, 7, dtype=torch.int8),
    "all of int64": lambda x: x.long().random_(-(2**63), None),
    "random": lambda x: x.random_(),
    "rrelu": lambda x: F.rrelu(x - 1, training=True),
    "dirichlet": lambda x: torch._sample_dirichlet(torch.stack([x + 0.3, x + 2], 1))[:, 0],
    "multinomial": lambda x: torch.arange(9.0).to(x.device).multinomial(COUNT, True),
    "multinomial in order": lambda x: (x[:, None] + torch.arange(5.0).to(x.device)).multinomial(2)[:, 1],
    **{f"poisson {n}": lambda x, n=n: torch.poisson(x + n) for n in (0, 0.5, 9, 12, 3e6)},
    **{f"gamma {n}": lambda x, n=n: torch._standard_gamma(x + n) for n in (0.1, 1, 7, 1e7)},
    **{
        f"binomial {a}": lambda x, a=a: torch.binomial(x + a[0], x + a[1])
        for a in ((9, 0.4), (50, 0.7), (1e5, 0.3), (4, 1))
    },
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_is_the_cpus(name):
    got = SAMPLERS[name](torch.zeros(COUNT).to("keel")).cpu()
    exact = name.startswith(("poisson", "gamma", "binomial"))  # in float32 the CPU's own tests of acceptance are loose
    assert distance(got, SAMPLERS[name](torch.zeros(COUNT, dtype=torch.float64 if exact else None))) < 0.022


def test_numbers_depend_on_the_seed_and_the_place_alone():
    def drawn(x):
        torch.manual_seed(3)
        return x.normal_().cpu()

    plain = drawn(torch.empty(63, 65, device="keel"))
    torch.testing.assert_close(drawn(torch.empty(65, 63, device="keel").T), plain)
    torch.testing.assert_close(drawn(torch.empty(5, device="keel")), plain[0, :5])
    assert not torch.equal(torch.randn(63, 65, device="keel").cpu(), plain)
    assert abs(torch.corrcoef(torch.stack([plain.flatten()[1:], plain.flatten()[:-1]]))[0, 1]) < 0.06


def test_generators():
    generator, on_cpu = torch.Generator("keel").manual_seed(1), torch.get_rng_state()
    state, default = generator.get_state(), torch.keel.get_rng_state()
    first = torch.rand(9, device="keel", generator=generator)
    assert torch.equal(torch.rand(9, device="keel", generator=generator.set_state(state)), first)
    assert torch.equal(torch.keel.get_rng_state(), default) and torch.equal(torch.get_rng_state(), on_cpu)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_never_reaches_the_upper_bound(dtype):
    assert torch.rand(COUNT, dtype=dtype, device="keel").cpu().max() < 1
    assert torch.randint(4096, (COUNT,), dtype=dtype, device="keel").cpu().max() < 4096


def test_dropout():
    x = (torch.rand(COUNT + 3) + 1).to("keel").requires_grad_()
    y = F.dropout(x, 0.25)
    assert y.grad_fn.name() == "NativeDropoutBackward0"
    y.backward(torch.ones_like(y))
    kept = y.detach().cpu() != 0
    assert abs(kept.float().mean() - 0.75) < 0.012
    torch.testing.assert_close((y.detach().cpu(), x.grad.cpu()), (x.detach().cpu() * kept / 0.75, kept / 0.75))


def test_randperm():
    order = torch.randperm(3000, device="keel").cpu()
    assert torch.equal(order.sort().values, torch.arange(3000))
    assert abs((order[1:] > order[:-1]).float().mean() - 0.5) < 0.03


def test_tiny_concentrations_still_sum_to_one():
    shares = distributions.Dirichlet(torch.full((500, 3), 1e-4).to("keel")).sample().cpu()
    torch.testing.assert_close(shares.sum(1), torch.ones(500))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.long().normal_(),
        lambda x: x.bernoulli_(1.5),
        lambda x: (x * 2).bernoulli(),
        lambda x: torch.normal(x, -x),
        lambda x: torch.poisson(-x),
        lambda x: x.byte().random_(0, 300),
        lambda x: x[:1].expand(3).uniform_(),
        lambda x: (x * 0).multinomial(1),
        lambda x: (x * math.inf).multinomial(2, True),
        lambda x: x.multinomial(4),
    ],
)
def test_refuses_what_the_cpu_does(call):
    for device in ("cpu", "keel"):
        with pytest.raises(RuntimeError):
            call(torch.ones(3).to(device)).cpu()
