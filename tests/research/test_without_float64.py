"""The commands and the metrics on a device that has no float64, which is simulated."""

import lookalikes
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphfuse import metrics
from graphfuse._tools.cli import demo, main

MPS = torch.device("mps")


class OnMps(torch.Tensor):
    """CPU memory that claims to be elsewhere, as does whatever is computed from it."""

    device, is_cpu = MPS, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if getattr(function, "namespace", None) == "graphfuse":  # within, the claim is lost
            return result
        for x in tree_leaves(result):
            with torch._C.DisableTorchFunction():
                if isinstance(x, cls) and x.dtype == torch.float64:
                    raise TypeError(f"{function.__name__} needs float64, which MPS lacks")
        return result


class Transfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        if function is torch.Tensor.to and args[1:] and isinstance(args[1], (str, torch.device)):
            kind = OnMps if str(args[1]) == "mps" else torch.Tensor
            moved = (
                args[0]
                if isinstance(args[0], OnMps) == (kind is OnMps)
                else args[0].as_subclass(kind)
            )
            return function(moved, "cpu", *args[2:], **kwargs)
        if str(kwargs.get("device")) == "mps":
            made = function(*args, **kwargs | {"device": "cpu"})
            return tree_map_only(torch.Tensor, lambda x: x.as_subclass(OnMps)[...], made)
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def mps(monkeypatch):
    monkeypatch.delenv("GRAPHFUSE_BACKEND", raising=False)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    with Transfers():
        with pytest.raises(TypeError, match="MPS lacks"):
            torch.ones(1, device="mps").double()
        yield


@pytest.mark.parametrize(
    "measure",
    [
        lambda x, y, edges: metrics.smoothness_score(x, edges),
        lambda x, y, edges: metrics.smoothness_ratios(x, edges),
        lambda x, y, edges: metrics.accuracy(x, y),
        lambda x, y, edges: metrics.accuracy_by_degree(x, y, edges),
        lambda x, y, edges: metrics.accuracy_by_nstd(x, y),
    ],
)
def test_metrics(measure):
    case = torch.randn(20, 3), torch.randint(3, (20,)), torch.randint(20, (2, 40))
    assert measure(*(part.to(MPS) for part in case)) == measure(*case)


def test_train(tmp_path, capsys):
    lookalikes.write_ogb(tmp_path, "ogbn-arxiv")
    line = "train --device mps --dataset ogbn-arxiv --epochs 1 --K 2 --root"
    assert main([*line.split(), str(tmp_path)]) == 0
    assert "test accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_demo(monkeypatch):
    for name, value in {"_NODES": 200, "_STEPS": 2, "_EPOCHS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    # A message is traced on stand-ins that claim its device, and torch aborts unless that is real.
    monkeypatch.setattr(demo, "_compare_messages", lambda edge_index: None)
    assert main(["demo", "--device", "mps"]) == 0  # so it agrees with the float64 reference


def test_bench(tmp_path, capsys):
    path = tmp_path / "g.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 0.5\n3 1 2\n")
    assert main(["bench", str(path), "--device", "mps", "--steps", "2"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
