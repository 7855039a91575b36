import gc

import pytest
import torch_geometric.nn as pyg
from pyg_cases import BASIC
from torch import distributed

from graphfuse._ops.propagate import api as propagate
from graphfuse._ops.spmm import api as spmm
from graphfuse.pyg import _attention_base, _captured, _messages

# PyG generates a class's `propagate` for its first instance, without the path for sparse matrices
# if that instance has, say, a list of aggregations. Tests run in any order, so plain ones lead.
for name, arguments in BASIC.items():
    getattr(pyg, name)(**arguments)


@pytest.fixture
def iterations(monkeypatch):
    """The width of the features in each fused propagation, aggregation or attention."""
    widths = []

    def count(module, name):
        function = getattr(module, name)

        def counted(x, *others, **keywords):
            widths.append(getattr(x, "value", x).shape[-1])
            return function(x, *others, **keywords)

        monkeypatch.setattr(module, name, counted)

    count(propagate, "apply")
    count(spmm, "apply")
    count(_attention_base, "attend")
    return widths


@pytest.fixture
def one_rank():
    """A process group. A wrapper that outlived it would free it with the GIL held, and may hang."""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()
    distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _small_graphs_reach_the_kernels(request, monkeypatch):
    if request.path.name != "test_pyg_small_graphs.py":
        monkeypatch.setattr(_messages, "MOST_ELEMENTS_ON_A_CPU", 0)
        monkeypatch.setattr(_captured, "LEAST_ELEMENTS_ON_A_CPU", 0)
