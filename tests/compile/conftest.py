import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def compiled_afresh_and_fused():
    torch.compiler.reset()
    warnings.filterwarnings("error", "Keel runs a graph without fusion")
