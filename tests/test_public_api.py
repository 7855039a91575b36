"""What is released stays: the names and signatures in public_api.txt, and the stored formats.

`python tests/test_public_api.py` prints the present list. A line may be added, or gain a keyword.
"""

import copy
import importlib
import inspect
import pickle
from pathlib import Path

import pytest
import torch

import graphfuse as gf

MODULES = ("", ".reference", ".pyg", ".distributed", ".metrics", ".models")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(path, value):
    if inspect.ismodule(value) or not callable(value):
        yield path
    elif not inspect.isclass(value):
        yield f"{path}{signature(value)}"
    else:
        # A constructor inherited from PyG changes with PyG.
        inherited = getattr(value.__init__, "__module__", "").startswith("torch")
        yield path if inherited else f"{path}{signature(value)}"
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", member)


def public_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"graphfuse{suffix}")
        for name in module.__all__:
            yield from describe(f"graphfuse{suffix}.{name}", getattr(module, name))


def test_names_and_signatures():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert sorted(public_surface()) == pinned


@pytest.mark.parametrize("name", gf.reference.__all__)
def test_the_reference_has_the_same_signatures(name):
    assert signature(getattr(gf.reference, name)) == signature(getattr(gf, name))


GRAPH_FORMAT_1 = {
    "version": 1,
    "edge_index": torch.tensor([[0, 1], [1, 1]], dtype=torch.int32),
    "edge_weight": torch.tensor([1.0, 3.0]),
    "num_nodes": 3,
    "normalization": "rw",
    "self_loops": False,
}


def test_a_graph_of_format_1_opens():
    graph = gf.Graph.__new__(gf.Graph)
    graph.__setstate__(GRAPH_FORMAT_1)
    assert gf.propagate(torch.tensor([[8.0], [4], [2]]), graph).tolist() == [[0], [5], [0]]


def test_a_state_dict_of_format_1_opens():
    layer = gf.FusedGCNPlus(2, norm=gf.FusedResNorm(track_running_stats=True))
    values = {"running_avg_nstd": 2.0, "running_max_nstd": 3.0, "num_batches_tracked": 7}
    layer.load_state_dict({f"norm.{name}": torch.tensor(v) for name, v in values.items()})
    assert {name: getattr(layer.norm, name).item() for name in values} == values


@pytest.mark.parametrize(
    ("stored", "key"),
    [(gf.Graph(torch.tensor([[0], [1]])), "version"), (gf.FusedGCNPlus(2), "_format_version")],
    ids=["Graph", "module"],
)
def test_a_newer_format_is_refused(stored, key):
    with pytest.raises(ValueError, match="upgrade graphfuse"):
        copy.copy(stored).__setstate__({**stored.__getstate__(), key: 2})


def test_pickles_name_only_public_paths():
    stored = gf.Graph(torch.tensor([[0], [1]])), gf.FusedGCNPlus(2, norm=gf.FusedResNorm())
    assert b"graphfuse._" not in pickle.dumps(stored)


if __name__ == "__main__":
    print(*sorted(public_surface()), sep="\n")
