"""The documented bound holds on a hub of any size."""

import pytest
import torch

from hub_cases import MEANS, errors
from support import TOLERANCE


@pytest.mark.parametrize(
    ("backend", "name"),
    [*(("cpp", name) for name in MEANS), ("torch", "gat")],
    indirect=["backend"],
)
def test_four_million_equal_terms(backend, name):
    assert max(errors(MEANS[name])) <= TOLERANCE[torch.float32]
