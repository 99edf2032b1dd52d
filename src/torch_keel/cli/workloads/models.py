"""Well-known architectures, with random weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DARKNET_OUTPUTS = 1280


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias), nn.BatchNorm2d(outputs)]


def darknet19() -> nn.Sequential:
    """The backbone of YOLOv2, for grey images."""
    layers: list[nn.Module] = []
    channels = 1
    for width, depth in ((32, 1), (64, 1), (128, 3), (256, 3), (512, 5), (1024, 5)):
        if layers:
            layers.append(nn.MaxPool2d(2))
        for place in range(depth):
            outputs, size = (width // 2, 1) if place % 2 else (width, 3)
            layers += [*_conv_norm(channels, outputs, size, bias=True), nn.ReLU()]
            channels = outputs
    return nn.Sequential(*layers, nn.Conv2d(channels, DARKNET_OUTPUTS, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class _Bottleneck(nn.Module):
    """ResNet-50's block: three convolutions, and a path around them."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(*(_conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50() -> nn.Sequential:
    layers = [*_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, depth, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for place in range(depth):
            layers.append(_Bottleneck(channels, width, 1 if place else stride))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class TextClassifier(nn.Module):
    """A transformer encoder that sorts texts into four classes. With ``norm_first=False`` it is laid out as BERT is."""

    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int, norm_first: bool) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.entry = nn.Identity() if norm_first else nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.1, "gelu", batch_first=True, norm_first=norm_first
        )
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.pool = nn.Identity() if norm_first else nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.classes = nn.Linear(width, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        states = self.layers(self.entry(self.words(tokens) + self.positions(positions)))
        return self.classes(self.pool(states[:, 0]))


class Recurrent(nn.Module):
    """Two LSTM layers, which give an output for each step of a sequence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.LSTM(width, width, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[0]  # type: ignore[no-any-return]


class GraphNetwork(nn.Module):
    """GraphSAGE. It takes edges, ten for each node, and classifies the first few nodes."""

    features: Tensor

    def __init__(self, features: Tensor, classes: int, seeds: int) -> None:
        super().__init__()
        self.register_buffer("features", features)
        width, self.seeds = features.size(1), seeds
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        self.classes = nn.Linear(width, classes)

    def forward(self, edges: Tensor) -> Tensor:
        x, (sources, targets) = self.features[: edges.size(0) // 10], edges.unbind(1)
        degrees = x.new_ones(x.size(0), 1).index_add_(0, targets, x.new_ones(edges.size(0), 1))
        for layer in self.layers:
            neighbours = torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources)) / degrees
            x = layer(torch.cat([x, neighbours], 1)).relu()
        return self.classes(x[: self.seeds])  # type: ignore[no-any-return]


class _DecoderBlock(nn.Module):
    """One layer of GPT-2: attention over the cache, then a perceptron."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        keys.index_copy_(2, positions, key)
        values.index_copy_(2, positions, value)
        x = x + self.merge(F.scaled_dot_product_attention(query, keys, values, visible).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    """GPT-2 for one sequence, with a key-value cache of fixed length. It returns the likeliest next token."""

    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(_DecoderBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        for layer in range(depth):
            for kind in ("keys", "values"):
                self.register_buffer(f"{kind}{layer}", torch.zeros(1, heads, length, width // heads))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        visible = torch.arange(self.positions.num_embeddings, device=tokens.device) <= positions[:, None]
        x = self.words(tokens) + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, positions, visible, getattr(self, f"keys{layer}"), getattr(self, f"values{layer}"))
        return F.linear(self.norm(x[:, -1:]), self.words.weight).argmax(-1)
