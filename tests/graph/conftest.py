"""Features, and a count of the layouts that a test causes."""

import pytest
import torch

from graphfuse._graph import snapshots
from support import features
from training_cases import D, N


@pytest.fixture
def x():
    return features(N, D, dtype=torch.float64)


@pytest.fixture
def layouts(monkeypatch):
    """Grows by one whenever a graph is laid out."""
    taken, take = [], snapshots.take_structure
    monkeypatch.setattr(snapshots, "take_structure", lambda *a: taken.append(1) or take(*a))
    return taken
