"""Threads and forked processes that share a graph."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import graphfuse as gf
from support import features, random_edges
from training_cases import smooth, with_gradient


@pytest.mark.parametrize("raw", [True, False])
def test_threads_share_one_fresh_graph(raw):
    inputs = [features(500, 8 + i) for i in range(8)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for seed in range(3):
            edges = random_edges(500, 5000, seed=seed)
            graph = edges.clone() if raw else gf.Graph(edges, num_nodes=500)
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(with_gradient, inputs, [graph] * len(inputs)))
            assert all(map(torch.equal, results, [with_gradient(x, edges) for x in inputs]))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_after_the_parent_used_its_threads():
    x, edges = features(4000, 32), random_edges(4000, 60_000)
    graph = gf.Graph(edges, num_nodes=len(x))

    def collate(_):
        fresh = gf.Graph(edges, num_nodes=len(x))
        return smooth(gf, x, graph), smooth(gf, x, fresh), fresh

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = smooth(gf, x, graph)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
        [(inherited, built, sent)] = DataLoader([0], collate_fn=collate, **options)
    finally:
        torch.set_num_threads(threads)
    for result in (inherited, built, smooth(gf, x, sent)):
        assert torch.equal(result, expected)
