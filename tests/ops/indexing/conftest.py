import pytest
import torch


@pytest.fixture(params=["any order", "repeatable"])
def either_path(request):
    """Runs a test with atomics, and again with the sort that takes their place."""
    torch.use_deterministic_algorithms(request.param == "repeatable")
    yield
    torch.use_deterministic_algorithms(False)
