"""Choosing a back end, and what importing the package costs."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphfuse as gf
from graphfuse._core import backends
from support import features, random_edges


def test_use_backend_nests_and_overrides_the_environment(monkeypatch, cpp):
    x = torch.ones(2, 2)
    with gf.use_backend("torch"):
        monkeypatch.setenv("GRAPHFUSE_BACKEND", "triton")
        with gf.use_backend("auto"):
            assert gf.backend_for(x) == "cpp"
        assert gf.backend_for(x) == "torch"
    assert gf.backend_for(x) == "cpp"


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("GRAPHFUSE_BACKEND", "torch")
    assert gf.backend_for(torch.ones(2, 2)) == "torch"
    monkeypatch.setenv("GRAPHFUSE_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"GRAPHFUSE_BACKEND.*'cuda'"):
        gf.resnorm(torch.ones(2, 2))


def test_a_named_back_end_runs_or_raises(cpp):
    with pytest.raises(RuntimeError, match="only on the CPU"):
        gf.backend_for(torch.ones(2, 2, device="meta"))
    with pytest.raises(ValueError, match="'fast'"), gf.use_backend("fast"):
        pass


def test_a_graph_is_built_where_the_chosen_back_end_cannot_run(monkeypatch, cpp):
    why_not = backends.why_not
    monkeypatch.setattr(
        backends, "why_not", lambda name, device: name == "triton" or why_not(name, device)
    )
    with gf.use_backend("triton"):
        graph = gf.Graph(torch.tensor([[0], [1]]), normalization="rw")
    assert gf.propagate(torch.tensor([[2.0], [4]]), graph).tolist() == [[2], [3]]


def test_a_fast_back_end_does_all_the_work_itself(backend, device, monkeypatch):
    """Backward too, although it runs outside the block that chose the back end."""
    package = Path(gf.__file__).parent
    for path in [*package.glob("_ops/*/spec.py"), *package.rglob("plain.py")]:
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        module = importlib.import_module(name)
        if path.name == "spec.py":
            monkeypatch.delattr(module, "formula")
        elif backend != "torch":
            for name, function in inspect.getmembers(module, inspect.isfunction):
                if function.__module__ == module.__name__:
                    monkeypatch.delattr(module, name)
    x, edges = features(20, 4, device=device).requires_grad_(), random_edges(20, 50, device=device)
    with pytest.raises(AttributeError, match="formula"):
        gf.reference.spmm(edges, x)
    y = gf.gcn_plus_resnorm(gf.gcn_plus_resnorm(x, edges, K=2), edges, K=2, every_step=True)
    y = gf.propagate(y, edges, coefficients=x[:3]) + gf.spmm(edges, y, "max")
    y = gf.dropout(gf.dropout(y, activation="relu"), activation="gelu")
    y = gf.gatv2(y[:, None], x[:, None], x[:1], edges, dropout=0.5)[:, 0]
    y = gf.spmm(edges, y, edge_weight=gf.edge_softmax(y[edges[0], 0], edges))
    with gf.use_backend("torch"):
        y.square().sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.slow
def test_importing_loads_no_optional_library():
    script = "import sys, graphfuse; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"triton", "torch_geometric", "matplotlib", "scipy", "pandas"} & set(loaded)
