"""What is known of each maker's chips, whatever their driver."""

AMD, APPLE, INTEL, NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE  # their PCI numbers

# How many an invocation can have without spilling. Intel's is from Mesa's compiler, in `python -m tools.spills`, and
# NVIDIA's from its table of compute capabilities.
REGISTERS = {INTEL: 96, NVIDIA: 255}
