"""Where Keel meets PyTorch: registration, ``torch.keel``, the CPU fallback, autocast and collectives."""

NAME = "keel"
