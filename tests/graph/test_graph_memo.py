"""Derived data across a GPU's streams and CUDA graph captures, against stand-ins for them."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest
import torch

import graphfuse as gf
from graphfuse._core import compat
from graphfuse._graph import structure
from graphfuse._graph.memo import memo_for

ON_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(current=1, capturing=False, streams=defaultdict(Mock), recorded=[])
    monkeypatch.setattr(compat, "_raw_stream", lambda index: gpu.current)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu.streams[gpu.current])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: gpu.recorded.append(pair))
    return gpu


def build():
    return torch.ones(1), [None, torch.ones(2)]


def test_another_stream_waits_once_for_the_snapshot_and_the_value_and_holds_both(gpu):
    memo = memo_for(ON_GPU, torch.ones(3))
    value = memo.remember("key", build)
    assert memo.remember("key", build) is value
    assert gpu.recorded == []
    gpu.current = 2
    assert all(memo.remember("key", build) is value for _ in range(2))
    assert gpu.streams[2].wait_stream.call_args_list == [call(gpu.streams[1])] * 2
    assert [(len(x), stream) for x, stream in gpu.recorded] == [
        (n, gpu.streams[2]) for n in (3, 1, 2)
    ]


def test_a_graphs_snapshots_are_held_for_the_stream_that_uses_them(gpu, monkeypatch):
    monkeypatch.setattr(structure, "memo_for", lambda *snapshots: memo_for(ON_GPU, *snapshots))
    with gf.use_backend("torch"):
        graph = gf.Graph(torch.tensor([[0, 1], [1, 1]]), torch.tensor([2.0, 3.0]))
        gpu.current = 2
        gf.propagate(torch.ones(2, 2), graph)
    held = {x.data_ptr() for x, stream in gpu.recorded if stream is gpu.streams[2]}
    snapshots = graph._edges, graph._weight, graph._adjacency.structure.loops
    assert held >= {x.data_ptr() for x in snapshots}


def test_a_capture_uses_what_is_there_and_leaves_nothing_behind(gpu):
    memo = memo_for(ON_GPU)
    earlier = memo.remember("earlier", build)
    gpu.current, gpu.capturing = 2, True
    assert memo.remember("earlier", build) is earlier
    captured = memo.remember("key", build)
    gpu.streams[2].wait_stream.assert_not_called()
    gpu.capturing = False
    assert memo.remember("key", build) is not captured


def test_what_belongs_to_a_capture_is_built_once_in_it(gpu):
    gpu.capturing = True
    memo = memo_for(ON_GPU)
    assert memo.remember("key", build) is memo.remember("key", build)


def test_what_a_replay_changes_is_not_kept_outside_it_nor_shared_between_its_streams(gpu):
    gpu.capturing = True
    memo = memo_for(ON_GPU)
    captured = memo.remember("forward", build)
    gpu.current = 2
    assert memo.remember("forward", build) is not captured
    gpu.capturing = False
    assert memo.remember("forward", build) is captured  # each replay refreshes it
    assert memo.remember("backward", build) is not memo.remember("backward", build)
