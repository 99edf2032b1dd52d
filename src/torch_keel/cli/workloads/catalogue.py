"""The workloads. Each sets itself up on a device and returns its step, whose result depends on all of its work."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import models

Step = Callable[[], Tensor]
Batches = Callable[[], tuple[Tensor, Tensor]]  # gives inputs, and targets that are on the device
T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """The options of one ``keel bench`` run, from which each workload builds itself."""

    device: str
    size: str = "full"  # or "small". The sizes in the workloads' names are those of "full"
    compile: bool = False
    tf32: bool = False
    defaults: bool = False  # PyTorch's: TF32 for convolutions alone

    def pick(self, full: T, small: T) -> T:
        return full if self.size == "full" else small

    def model(self, model: nn.Module) -> Any:
        return torch.compile(model.to(self.device)) if self.compile else model.to(self.device)


def _training(setup: Setup, network: nn.Module, inputs: Tensor, targets: Tensor, half: bool) -> Step:
    batch = inputs.to(setup.device), targets.to(setup.device)
    return _trained(setup, network, lambda: batch, half)


def _trained(setup: Setup, network: nn.Module, batches: Batches, half: bool, capturable: bool = False) -> Step:
    model = setup.model(network)
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, 1e-4, capturable=capturable)

    def step() -> Tensor:
        inputs, targets = batches()
        loss_of = F.mse_loss if targets.is_floating_point() else F.cross_entropy
        optimizer.zero_grad()
        with torch.autocast(targets.device.type, torch.float16, enabled=half):
            loss = loss_of(model(inputs.to(targets.device)).float(), targets)
        loss.backward()
        optimizer.step()
        return parameters[-1]

    return step


def yolo(setup: Setup, batch: int, half: bool = False) -> Step:
    batch, side = setup.pick((batch, 256), (max(2, batch // 8), 32))
    images, targets = torch.rand(batch, 1, side, side), torch.rand(batch, models.DARKNET_OUTPUTS)
    return _training(setup, models.darknet19(), images, targets, half)


def resnet(setup: Setup, half: bool = False) -> Step:
    batch, side = setup.pick((64, 224), (2, 32))
    return _training(setup, models.resnet50(), torch.rand(batch, 3, side, side), torch.randint(1000, (batch,)), half)


def _classification(setup: Setup, sizes: tuple[int, ...], norm_first: bool, half: bool) -> Step:
    batch, vocabulary, length, width, heads, depth = setup.pick(sizes, (4, 1000, 32, 64, 4, 2))
    model = models.TextClassifier(vocabulary, length, width, heads, depth, norm_first)
    return _training(setup, model, torch.randint(vocabulary, (batch, length)), torch.randint(4, (batch,)), half)


def text(setup: Setup, half: bool = False) -> Step:
    return _classification(setup, (32, 28996, 256, 256, 8, 4), True, half)


def bert(setup: Setup, half: bool = False) -> Step:
    return _classification(setup, (32, 30522, 128, 768, 12, 12), False, half)


def lstm(setup: Setup) -> Step:
    shape = setup.pick((70, 64, 650), (10, 4, 32))
    return _training(setup, models.Recurrent(shape[-1]), torch.rand(shape), torch.rand(shape), half=False)


def gpt2_decode(setup: Setup) -> Step:
    """Greedy decoding of 32 tokens after a prompt of 32, with each token read by the host as it comes."""
    vocabulary, half_length, width, heads, depth = setup.pick((50257, 32, 768, 12, 12), (1000, 4, 64, 4, 2))
    model = setup.model(models.Gpt2(vocabulary, 2 * half_length, width, heads, depth).eval())
    prompt = torch.randint(vocabulary, (1, half_length)).to(setup.device)

    @torch.no_grad()
    def step() -> Tensor:
        tokens, start = prompt, 0
        for end in range(half_length, 2 * half_length):
            tokens = model(tokens, torch.arange(start, end, device=setup.device))
            tokens.item()
            start = end
        return tokens

    return step


def _lengths(low: int, high: int) -> Iterator[int]:
    """Each once before any comes again."""
    return itertools.cycle(random.Random(0).sample(range(low, high), high - low))


def bert_ragged(setup: Setup) -> Step:
    """Each batch is padded to its own longest text."""
    batch, vocabulary, longest, width, heads, depth = setup.pick((32, 30522, 260, 768, 12, 12), (4, 1000, 32, 64, 4, 2))
    model = models.TextClassifier(vocabulary, longest, width, heads, depth, norm_first=False)
    lengths, labels = _lengths(longest // 6, longest), torch.randint(4, (batch,)).to(setup.device)
    return _trained(setup, model, lambda: (torch.randint(vocabulary, (batch, next(lengths))), labels), half=True)


def resnet_ragged(setup: Setup) -> Step:
    """Two images at a time, of any width, as a detector's backbone meets them."""
    height, narrowest, widest = setup.pick((480, 500, 780), (32, 32, 64))
    widths, labels = _lengths(narrowest, widest), torch.randint(1000, (2,)).to(setup.device)
    return _trained(setup, models.resnet50(), lambda: (torch.rand(2, 3, height, next(widths)), labels), half=False)


def gnn_ragged(setup: Setup) -> Step:
    """Each step samples a graph of another size."""
    fewest, width = setup.pick((20_000, 256), (200, 16))
    nodes = _lengths(fewest, fewest * 3 // 2)
    model = models.GraphNetwork(torch.randn(2 * fewest, width), classes=40, seeds=fewest // 20)
    edges, labels = torch.randint(fewest, (15 * fewest, 2)), torch.randint(40, (fewest // 20,))
    edges, labels = edges.to(setup.device), labels.to(setup.device)
    return _trained(setup, model, lambda: (edges[: 10 * next(nodes)], labels), half=False)


def camera(setup: Setup, graphed: bool = False) -> Step:
    """One frame at a time, which leaves the GPU waiting for the host unless the model is a graph."""
    frame = torch.rand(1, 3, *setup.pick((224, 224), (32, 32)))
    model, static = setup.model(models.resnet50().eval()), frame.to(setup.device)
    classify = torch.no_grad()(lambda: model(static).argmax())
    classify = _as_graph(setup, classify) if graphed else classify
    return lambda: (static.copy_(frame), classify())[1]


def policy(setup: Setup, graphed: bool = False) -> Step:
    """A training step of the small network that reinforcement learning uses."""
    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    batch = torch.randn(256, 17).to(setup.device), torch.randn(256, 6).to(setup.device)
    step = _trained(setup, model, lambda: batch, half=False, capturable=graphed and setup.device != "cpu")
    return _as_graph(setup, step) if graphed else step


def _as_graph(setup: Setup, step: Step) -> Step:
    if setup.device == "cpu":
        return step
    device = torch.get_device_module(setup.device)
    graph = getattr(device, "Graph", torch.cuda.CUDAGraph)()
    with device.stream(device.Stream()):
        step()
    device.synchronize()
    with device.graph(graph):
        result = step()
    return lambda: graph.replay() or result


def solve(setup: Setup) -> Step:
    systems = setup.pick(2**20, 2**12)
    matrices, right_sides = torch.randn(systems, 12, 12), torch.randn(systems, 12, 1)
    return partial(torch.linalg.solve, matrices.to(setup.device), right_sides.to(setup.device))


def matmul(setup: Setup, dtype: torch.dtype) -> Step:
    side = setup.pick(8192, 256)
    return partial(torch.mm, *(torch.randn(side, side).to(dtype).to(setup.device) for _ in range(2)))


def _floats(setup: Setup) -> Tensor:
    return torch.randn(setup.pick(2**26, 2**20))


def add(setup: Setup) -> Step:
    return partial(torch.add, _floats(setup).to(setup.device), _floats(setup).to(setup.device))


def upload(setup: Setup) -> Step:
    source = _floats(setup)
    return partial(torch.empty_like(source, device=setup.device).copy_, source)


def download(setup: Setup) -> Step:
    target = _floats(setup)
    return partial(target.copy_, target.to(setup.device, copy=True))


def chain(setup: Setup) -> Step:
    """Ops too small to keep a GPU busy, so that the time is the host's."""
    start = torch.randn(256).to(setup.device)

    def step() -> Tensor:
        x = start
        for _ in range(1000):
            x = x + 1.0
        return x

    return step


def cat(setup: Setup) -> Step:
    rows = torch.arange(8 * setup.pick(10_000, 500)).view(-1, 1, 8)
    return partial(torch.cat, [row.to(setup.device) for row in rows])


def small_tensors(setup: Setup) -> Step:
    count = setup.pick(62_500, 500)
    return lambda: [torch.zeros(100, 100, device=setup.device) for _ in range(count)].pop()


WORKLOADS: dict[str, Callable[[Setup], Step]] = {
    "yolo_b8": partial(yolo, batch=8),
    "yolo_b64": partial(yolo, batch=64),
    "yolo_b64_half": partial(yolo, batch=64, half=True),
    "resnet50_b64": resnet,
    "resnet50_b64_half": partial(resnet, half=True),
    "text_b32": text,
    "text_b32_half": partial(text, half=True),
    "bert_b32": bert,
    "bert_b32_half": partial(bert, half=True),
    "lstm_b64": lstm,
    "gpt2_decode": gpt2_decode,
    "bert_ragged": bert_ragged,
    "resnet50_ragged": resnet_ragged,
    "gnn_ragged": gnn_ragged,
    "camera": camera,
    "camera_graph": partial(camera, graphed=True),
    "policy": policy,
    "policy_graph": partial(policy, graphed=True),
    "solve_1m_12": solve,
    "mm_f32_8192": partial(matmul, dtype=torch.float32),
    "mm_f16_8192": partial(matmul, dtype=torch.float16),
    "add_256mb": add,
    "upload_256mb": upload,
    "download_256mb": download,
    "chain_1000": chain,
    "cat_10000": cat,
    "small_62500": small_tensors,
}
