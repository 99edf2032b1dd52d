"""The kernels of neural networks' layers, other than products, convolution and attention."""
