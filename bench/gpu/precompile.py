"""Fills Triton's cache on every core, and generates the graphs meanwhile.

Each job runs a miniature of one case, under a tuning that makes it launch the same kernels.
"""

import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch

import graphfuse as gf
from graphfuse._cli.measure import wait_for
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import Tuning

from . import ceilings, sweep
from .cases import GRAPHS, Case, Size, load_edges
from .timing import Row, describe
from .workloads import Normalization, Propagation

MINIATURE_NODES = 4096  # its hub must be longer than any piece in the sweep


def run_miniature(case: Case, tuning: Tuning, size: Size) -> None:
    size = size._replace(K=min(size.K, 3))  # a first step, a middle one and a last
    graph = GRAPHS.get(case.graph or "")
    nodes, full = 8 if size.toy else MINIATURE_NODES, size.rows if graph is None else graph.nodes
    if graph is None:
        problem = Normalization(size._replace(rows=nodes))
        tuning = tuning._replace(node_run=max(1, tuning.node_run * nodes // full))
    elif case.is_small:  # whether it has pieces depends on its hubs, and it is small already
        edges = graph.generator(graph.toy_scale if size.toy else graph.scale)
        problem = Propagation(case, edges, nodes if size.toy else full, size)
    else:
        spokes = torch.stack([torch.zeros(nodes - 1, dtype=torch.int64), torch.arange(1, nodes)])
        problem = Propagation(case, torch.cat([spokes, spokes.flip(0)], 1), nodes, size)
        tuning = tuning._replace(
            cache_bytes=tuning.cache_bytes * nodes // full,
            small_edges=0 if graph.edges >= tuning.small_edges else tuning.small_edges,
        )
    with gf.use_backend("triton"), runtime.use_tuning(tuning):
        problem.ours()()
    wait_for(size.device)


def _run_bare_gathers(size: Size) -> None:
    gather = ceilings.Gather(size)
    for shape in ceilings.SHAPES:
        gather.run(*shape)


def _generate(name: str, size: Size, scratch: Path) -> None:
    load_edges(name, size, scratch)  # returning it would send it through a pipe


def _jobs(size: Size, scratch: Path) -> Iterator[tuple[str, Callable[[], None]]]:
    for name in GRAPHS:
        yield "generate a graph", partial(_generate, name, size, scratch)
    yield "compile the bare gathers", partial(_run_bare_gathers, size)
    default = runtime.tuning_on(size.device)
    changes = sweep.changes(default)
    for case in changes:
        yield "compile a case", partial(run_miniature, case, default, size)
    for case, (_, *others) in changes.items():
        for change in others[-1:] if size.toy else others:  # the interpreter has no cache to fill
            tuning = default._replace(**change)
            yield "compile for the sweep", partial(run_miniature, case, tuning, size)


def rows(size: Size, scratch: Path) -> Iterator[Row]:
    start, jobs = time.monotonic(), list(_jobs(size, scratch))
    workers = 1 if size.toy else min(len(os.sched_getaffinity(0)), 16)
    context = multiprocessing.get_context("spawn")  # a forked child cannot use CUDA
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        kinds = {pool.submit(job): kind for kind, job in jobs}
        asked, left = Counter(kinds.values()), Counter(kinds.values())
        for future in as_completed(kinds):
            row = {"candidate": (kind := kinds[future]), "processes": workers}
            if isinstance(error := future.exception(), Exception):
                yield row | {"problem": describe(error)}
            left[kind] -= 1
            if not left[kind]:
                yield row | {"jobs": asked[kind], "ended after, s": time.monotonic() - start}
