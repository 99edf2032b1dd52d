"""The ``torch.compile`` back end. It loads Dynamo, so it is imported only when something is first compiled.

A graph is captured by running its eager ops on tensors with no memory, and noting the plans that they ask for.
Their launches are fused, given memory, and joined into a few plans, which the runtime replays.
"""
