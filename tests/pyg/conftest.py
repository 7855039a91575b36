import pytest

from graphfuse._ops.propagate import calls
from graphfuse._ops.spmm import functions as spmm
from graphfuse.pyg import _attending, _messages


@pytest.fixture
def iterations(monkeypatch):
    """The width of the features in each fused propagation, aggregation or attention."""
    widths = []

    def count(module, name, position):
        function = getattr(module, name)

        def counted(*arguments, **keywords):
            x = arguments[position]
            widths.append(getattr(x, "value", x).shape[-1])
            return function(*arguments, **keywords)

        monkeypatch.setattr(module, name, counted)

    count(calls, "apply", 0)
    count(spmm, "apply", 0)
    count(_attending, "attend", 1)
    return widths


@pytest.fixture(autouse=True)
def _small_graphs_reach_the_kernels(request, monkeypatch):
    if request.path.name != "test_pyg_small_graphs.py":
        monkeypatch.setattr(_messages, "MOST_ELEMENTS_ON_A_CPU", 0)
