"""graphfuse beside its peers, and beside the targets that are set for an H100."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import truediv
from pathlib import Path

import torch
from torch.nn.functional import layer_norm

from . import ceilings
from .cases import ARXIV, CORA, FRESH, PROTEINS, PROTEINS_BFLOAT16, Size
from .replay import replayed
from .timing import Answer, Candidate, Row, Run, checked, paired, timed
from .workloads import Aggregation, Attention, Normalization, plain_resnorm, propagation_of

RESNORM_PASSES = 8  # over the matrix, forward and backward; a copy makes two
SPMM_PEERS = {"mean": "cuSPARSE", "max": "scatter_reduce"}


def _aiming(row: Row, target: str | None) -> Row:
    return row | {"H100 target": target} if target else row


def _peer(
    ours: Candidate,
    answer: Answer,
    size: Size,
    name: str,
    prepare: Callable[[], Run],
    target: float | None = None,
) -> Row:
    row = paired(checked(answer, name, prepare), ours, size, "graphfuse's speed-up", truediv)
    return _aiming(row, f"speed-up of {target:g}" if target else None)


def propagation(size: Size, scratch: Path) -> Iterator[Row]:
    ceiling = ceilings.l2_gather_rate(scratch)
    for case in (PROTEINS, PROTEINS_BFLOAT16, ARXIV):
        problem = propagation_of(case, size, scratch)
        ours = checked(problem.answer, "graphfuse", problem.ours)
        row = ceilings.with_rate(timed(ours, size), problem.gathered_bytes, "gathered GB/s")
        if ceiling and "ms" in row:
            row["share of L2 gather rate"] = row["gathered GB/s"] / ceiling
        yield _aiming(row, None if case == ARXIV else "share of 0.85")

        peer = partial(_peer, ours, problem.answer, size)
        for dtype in dict.fromkeys([case.dtype, torch.float32]):
            name = f"cuSPARSE loop, {str(dtype).removeprefix('torch.')}"
            yield peer(name, partial(problem.sparse_loop, dtype), 2 if case == ARXIV else 1)
        if case == ARXIV:
            yield peer("PyG's APPNP on CSR", problem.pyg_on_csr)


def spmm(size: Size, scratch: Path) -> Iterator[Row]:
    operands = propagation_of(ARXIV, size, scratch)
    for reduce, name in SPMM_PEERS.items():
        problem = Aggregation(operands, reduce)
        ours = checked(problem.answer, "graphfuse", problem.ours)
        yield timed(ours, size)
        yield _peer(ours, problem.answer, size, name, problem.peer, 1)


def attention(size: Size, scratch: Path) -> Iterator[Row]:
    operands = propagation_of(ARXIV, size, scratch)
    for name in ("gat", "gatv2", "dot_attention"):
        problem = Attention(operands, name)
        ours = checked(problem.answer, "graphfuse", problem.ours)
        yield timed(ours, size)
        yield _peer(ours, problem.answer, size, "PyG's ops", problem.peer, 2)


def small_graphs(size: Size, scratch: Path) -> Iterator[Row]:
    for case in (CORA, FRESH):
        problem = propagation_of(case, size, scratch)
        ours = checked(problem.answer, "graphfuse", problem.ours)
        yield timed(ours, size)
        peer = partial(_peer, ours, problem.answer, size)
        yield peer("PyG's APPNP", problem.pyg_on_edges, 2)
        if case == CORA:
            yield peer("cuSPARSE loop, float32", partial(problem.sparse_loop, torch.float32))
    # Last, since a capture that fails can leave the process unable to use the GPU.
    cora = propagation_of(CORA, size, scratch)
    yield timed(checked(cora.answer, "graphfuse, CUDA graph", lambda: replayed(cora.ours())), size)


def resnorm(size: Size, scratch: Path) -> Iterator[Row]:
    problem = Normalization(size)
    answer, copy = problem.answer, ceilings.copy_of(problem.x, problem.answer.case)

    def rated(candidate: Candidate) -> Row:
        def share(own: float, copying: float) -> float:
            return RESNORM_PASSES / 2 * copying / own

        row = paired(candidate, copy, size, "share of copy rate", share)
        return _aiming(row, "share of 0.85")

    yield rated(ours := checked(answer, "graphfuse", problem.ours))
    yield _peer(ours, answer, size, "eager PyTorch", partial(problem.run_of, plain_resnorm))
    simpler = partial(layer_norm, normalized_shape=[size.width])
    name, prepare = "layer_norm, a simpler function", partial(problem.run_of, simpler)
    yield _peer(ours, problem.answer_of(simpler), size, name, prepare)
    yield rated(checked(answer, "graphfuse, CUDA graph", lambda: replayed(problem.ours())))

    def compiled() -> Run:
        backend = "aot_eager" if size.toy else "inductor"
        return problem.run_of(torch.compile(plain_resnorm, backend=backend))

    yield _peer(ours, answer, size, "torch.compile", compiled)
