import pytest

from graphfuse._ops.propagate import calls


@pytest.fixture
def iterations(monkeypatch):
    """The graph of each fused propagation."""
    graphs, iterate = [], calls.apply
    monkeypatch.setattr(calls, "apply", lambda *a: graphs.append(a[1]) or iterate(*a))
    return graphs
