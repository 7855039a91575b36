"""GCN+ (beta = 0) as an expert would write it in plain PyTorch, to compare against.

The matrix and its transpose are built once, updates are in place, and backward keeps nothing.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Product = Callable[[Tensor], Tensor]  # z -> M z, as a fresh tensor
CPU_METHODS = ("embedding_bag", "sparse.mm", "sparse.mm-sum")


def methods(device: torch.device) -> tuple[str, ...]:
    """Only the CPU and CUDA are sure to have sparse CSR tensors."""
    return {"cpu": CPU_METHODS, "cuda": CPU_METHODS[:2]}.get(device.type, CPU_METHODS[:1])


def csr(rows: Tensor, columns: Tensor, values: Tensor, num_nodes: int) -> Tensor:
    """With 32-bit indices, which are the faster ones."""
    order = (rows.long() * num_nodes + columns).argsort()
    offsets = torch.cat([rows.new_zeros(1), rows.bincount(minlength=num_nodes).cumsum(0)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # "support is in beta state"
        return torch.sparse_csr_tensor(
            offsets.int(), columns[order].int(), values[order], (num_nodes, num_nodes)
        )


def propagation_matrices(
    edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """P under "sym" with self loops, and its transpose. They are on the CPU unless on CUDA."""
    source, target = edge_index if edge_index.is_cuda else edge_index.cpu()
    lacks_loop = torch.ones(num_nodes, dtype=torch.bool, device=source.device)
    lacks_loop[source[source == target]] = False
    loops = lacks_loop.nonzero()[:, 0].to(source.dtype)
    source, target = torch.cat([source, loops]), torch.cat([target, loops])
    values = torch.ones(len(source), device=source.device)
    if edge_weight is not None:
        values[: len(edge_weight)] = edge_weight.to(source.device)
    degree = values.new_zeros(num_nodes, dtype=torch.float64).index_add_(0, target, values.double())
    scale = degree.rsqrt().masked_fill_(degree == 0, 0).float()
    values *= scale[source] * scale[target]
    return csr(target, source, values, num_nodes), csr(source, target, values, num_nodes)


def product(matrix: Tensor, method: str, device: torch.device | None = None) -> Product:
    if method == "sparse.mm":
        return lambda z: torch.sparse.mm(matrix, z)
    if method == "sparse.mm-sum":
        return lambda z: torch.sparse.mm(matrix, z, "sum")
    parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    offsets, columns, values = (part.to(device) for part in parts)
    return lambda z: embedding_bag(
        columns, z, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class Linear(torch.autograd.Function):
    """Applies a linear map, given the map and its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Product, transposed: Product) -> Tensor:
        ctx.transposed = transposed
        return apply(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad.contiguous()), None, None


def gcn_plus_loop(
    matrices: tuple[Tensor, Tensor],
    method: str,
    K: int,
    alpha: float = 9.0,
    device: torch.device | None = None,
) -> Callable[[Tensor], Tensor]:
    def loop(multiply: Product) -> Product:
        def run(h: Tensor) -> Tensor:
            z = h
            for _ in range(K):
                z = multiply(z).lerp_(h, 1 / (1 + alpha))  # one pass over the features
            return z

        return run

    forward, backward = (loop(product(matrix, method, device)) for matrix in matrices)
    return lambda h: Linear.apply(h, forward, backward)
