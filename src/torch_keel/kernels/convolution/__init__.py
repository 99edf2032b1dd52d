"""Convolution and its two gradients, in any number of dimensions.

Images are [batch, group, channel, *space] and weights are [group, output channel, input channel, *taps]. With
`relaxed`, float32 may keep only about 16 bits.
"""

from torch_keel.kernels.convolution.methods import forward, input_gradient, weight_gradient
from torch_keel.kernels.convolution.window import Window

__all__ = ["Window", "forward", "input_gradient", "weight_gradient"]
