"""The ``torch.compile`` back end, and what is behind ``torch.keel.Graph``. Each is imported when it is first used.

A graph is captured by running its eager ops on tensors with no memory, and noting the plans that they ask for.
Their launches are fused, given memory, and joined into a few plans, which the runtime replays.
"""
