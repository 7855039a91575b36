"""What is timed: GCN+, spmm, attention and ResNorm, forward and backward, and their peers."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

import graphfuse as gf
from graphfuse._cli import peers
from graphfuse._cli.measure import forward_backward

from .cases import FRESH, GRAPHS, Case, Size, load_edges
from .timing import Answer, Run

ALPHA = 9.0
HEADS = 4


class Propagation:
    def __init__(self, case: Case, edges: Tensor, num_nodes: int, size: Size) -> None:
        self.case, self.num_nodes = case, num_nodes
        # PyG takes only int64, so on its cases both sides start from that.
        self.edges = edges.to(size.device, torch.int64 if case.is_small else torch.int32)
        self.K = size.small_K if case.is_small else size.K
        shape = num_nodes, size.small_width if case.is_small else size.width
        self.x, self.grad = (torch.randn(shape, device=size.device).to(case.dtype) for _ in "xg")

    @cached_property
    def answer(self) -> Answer:
        """GCN+ treats all columns alike, so two random mixtures of them test every one."""
        width, dtype = self.x.shape[1], str(self.case.dtype).removeprefix("torch.")
        mix = torch.randn(width, 2, dtype=torch.float64, device=self.x.device)
        reference = partial(gf.reference.gcn_plus, graph=self.edges, K=self.K, alpha=ALPHA)
        exact = forward_backward(reference, self.x.double() @ mix, self.grad.double() @ mix)
        graph = "a fresh graph at each call" if self.case == FRESH else self.case.graph
        sizes = f"N = {self.num_nodes:,}, E = {self.edges.shape[1]:,}, D = {width}, K = {self.K}"
        return Answer(f"GCN+, {graph}, {dtype}, {sizes}", exact, mix)

    @property
    def gathered_bytes(self) -> int:
        """One row for each edge, at each step of both directions."""
        return 2 * self.K * self.edges.shape[1] * self.x[0].nbytes

    def ours(self) -> Run:
        """The graph is laid out now, under the tuning in force, unless it has to be fresh."""
        build = partial(gf.Graph, self.edges, num_nodes=self.num_nodes)
        kept = None if self.case == FRESH else build()
        return self.run_of(lambda h: gf.gcn_plus(h, kept or build(), K=self.K, alpha=ALPHA))

    def sparse_loop(self, dtype: torch.dtype) -> Run:
        matrix, transpose = peers.propagation_matrices(self.edges, None, self.num_nodes)
        # On a CPU only the product that takes a reduction has bfloat16.
        method = "sparse.mm-sum" if matrix.is_cpu and dtype == torch.bfloat16 else "sparse.mm"
        loop = peers.gcn_plus_loop((matrix.to(dtype), transpose.to(dtype)), method, self.K, ALPHA)
        return partial(forward_backward, loop, self.x.to(dtype), self.grad.to(dtype))

    def pyg_on_edges(self) -> Run:
        from torch_geometric.nn import APPNP

        layer = APPNP(self.K, 1 / (1 + ALPHA), cached=self.case != FRESH)
        return self.run_of(lambda h: layer(h, self.edges))

    def pyg_on_csr(self) -> Run:
        from torch_geometric.nn import APPNP

        layer = APPNP(self.K, 1 / (1 + ALPHA), normalize=False)
        matrix, _ = peers.propagation_matrices(self.edges, None, self.num_nodes)
        return self.run_of(lambda h: layer(h, matrix))

    def run_of(self, function: Callable[[Tensor], Tensor]) -> Run:
        return partial(forward_backward, function, self.x, self.grad)


class Aggregation:
    """spmm on the graph and the features of a Propagation."""

    def __init__(self, problem: Propagation, reduce: str) -> None:
        self.problem, self.reduce = problem, reduce

    @cached_property
    def answer(self) -> Answer:
        """A maximum mixes no columns, so the reference takes them a few at a time."""
        problem = self.problem
        reference = partial(gf.reference.spmm, problem.edges, reduce=self.reduce)
        slabs = zip(problem.x.double().split(8, 1), problem.grad.double().split(8, 1), strict=True)
        outs, grads = zip(*(forward_backward(reference, *slab) for slab in slabs), strict=True)
        sizes = (
            f"N = {problem.num_nodes:,}, E = {problem.edges.shape[1]:,}, D = {problem.x.shape[1]}"
        )
        case = f"spmm, {self.reduce}, {problem.case.graph}, {sizes}"
        return Answer(case, (torch.cat(outs, 1), torch.cat(grads, 1)))

    def ours(self) -> Run:
        graph = gf.Graph(self.problem.edges, num_nodes=self.problem.num_nodes)
        return self.problem.run_of(partial(gf.spmm, graph, reduce=self.reduce))

    def peer(self) -> Run:
        """cuSPARSE with a cached transpose. It has no maximum, so PyG scatters the messages."""
        (source, target), num_nodes = self.problem.edges.long(), self.problem.num_nodes
        if self.reduce == "max":

            def scatter(x: Tensor) -> Tensor:
                index = target[:, None].expand(-1, x.shape[1])
                return torch.zeros_like(x).scatter_reduce(
                    0, index, x.index_select(0, source), "amax", include_self=False
                )

            return self.problem.run_of(scatter)
        values = 1 / target.bincount(minlength=num_nodes)[target]
        ends = (target, source), (source, target)
        both = [peers.product(peers.csr(*end, values, num_nodes), "sparse.mm") for end in ends]
        return self.problem.run_of(lambda x: peers.Linear.apply(x, *both))


class Attention:
    """An attention function on the graph of a Propagation, with all operands from its features."""

    def __init__(self, problem: Propagation, name: str) -> None:
        self.problem, self.name = problem, name
        self.x, self.grad = (x.unflatten(1, (HEADS, -1)) for x in (problem.x, problem.grad))
        self.att = torch.randn_like(self.x[0]) * self.x.shape[2] ** -0.5

    def operands(self, x: Tensor, att: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.name == "gat":
            return x, x[..., 0], x[..., 1]
        return x, x, att if self.name == "gatv2" else x

    @cached_property
    def answer(self) -> Answer:
        """The reference holds a message for each edge, so it takes one head at a time."""
        problem, reference = self.problem, getattr(gf.reference, self.name)

        def exact(x: Tensor, grad: Tensor, att: Tensor) -> tuple[Tensor, ...]:
            return forward_backward(
                lambda x: reference(*self.operands(x, att), problem.edges), x, grad
            )

        heads = (x.double().split(1, -2) for x in (self.x, self.grad, self.att))
        outs, grads = zip(*map(exact, *heads), strict=True)
        sizes = f"N = {problem.num_nodes:,}, E = {problem.edges.shape[1]:,}"
        case = f"`{self.name}`, {problem.case.graph}, {sizes}, {HEADS} heads of {self.x.shape[2]}"
        return Answer(case, (torch.cat(outs, 1), torch.cat(grads, 1)))

    def ours(self) -> Run:
        graph = gf.Graph(self.problem.edges, num_nodes=self.problem.num_nodes)
        return self.run_of(partial(getattr(gf, self.name), graph=graph))

    def peer(self) -> Run:
        from attention_peers import by_pyg

        return self.run_of(partial(by_pyg, self.name, self.problem.edges.long()))

    def run_of(self, attend: Callable[..., Tensor]) -> Run:
        return partial(
            forward_backward, lambda x: attend(*self.operands(x, self.att)), self.x, self.grad
        )


class Normalization:
    def __init__(self, size: Size) -> None:
        self.x, self.grad = (torch.randn(size.rows, size.width, device=size.device) for _ in "xg")
        self.x[0] *= 2  # the gradient jumps where the largest NStd changes hands

    @cached_property
    def answer(self) -> Answer:
        return self.answer_of(gf.reference.resnorm)

    def answer_of(self, function: Callable[[Tensor], Tensor]) -> Answer:
        exact = forward_backward(function, self.x.double(), self.grad.double())
        return Answer("ResNorm, float32, {:,} x {}".format(*self.x.shape), exact)

    def ours(self) -> Run:
        return self.run_of(gf.resnorm)

    def run_of(self, function: Callable[[Tensor], Tensor]) -> Run:
        return partial(forward_backward, function, self.x, self.grad)


def plain_resnorm(x: Tensor) -> Tensor:
    """What one would write for `torch.compile`: the defaults of `gf.resnorm`, without checks."""
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    nstd = (variance + 1e-5).sqrt()
    return (x - (1 - nstd / nstd.amax()) * mean) * (nstd.mean() ** 0.5 / nstd**0.6)


def propagation_of(case: Case, size: Size, scratch: Path) -> Propagation:
    assert case.graph is not None
    edges = load_edges(case.graph, size, scratch)
    num_nodes = int(edges.max()) + 1 if size.toy else GRAPHS[case.graph].nodes
    return Propagation(case, edges, num_nodes, size)


def problem_of(case: Case, size: Size, scratch: Path) -> Propagation | Normalization:
    return Normalization(size) if case.graph is None else propagation_of(case, size, scratch)
