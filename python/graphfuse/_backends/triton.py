"""The primitives as Triton kernels: an adapter to the `graphfuse_triton` package."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._primitives import (
    Adjacency,
    DotsWith,
    Groups,
    MomentsOf,
    Norm,
    Operator,
    StepResult,
    Structure,
)

try:
    from graphfuse_triton import edges as edge_kernels
    from graphfuse_triton import gather, layout, norm_affine, norm_summary, runtime
    from graphfuse_triton.affine import apply_affine
    from graphfuse_triton.iterate import iterate as run_iteration
    from graphfuse_triton.row_stats import row_stats
    from graphfuse_triton.step import Epilogue
    from graphfuse_triton.step import fused_step as run_step
except (ImportError, AttributeError) as error:  # an older Triton lacks attributes that we use
    raise ImportError(
        f"the triton back end needs Triton 3.6 or later ({error}). GPU builds of torch bring the "
        "version that suits them; otherwise run: pip install 'triton>=3.6'"
    ) from error


def check_device(device: torch.device) -> None:
    # torch calls a ROCm device "cuda" too.
    if device.type != "cuda" and not (device.type == "cpu" and runtime.INTERPRETED):
        raise RuntimeError(
            f"the triton back end runs on CUDA and ROCm devices, not on {device}. To interpret "
            "its kernels on the CPU, set TRITON_INTERPRET=1 before Triton is imported."
        )
    # Tracing may name a GPU on a machine that has none.
    compiles = not runtime.INTERPRETED and torch.cuda.is_available()
    if compiles and (problem := runtime.why_no_launch(device)):
        raise RuntimeError(problem)


def _lengths(structure: Structure) -> list[layout.Lengths]:
    edges, size = structure.edges, structure.num_nodes
    return structure.memo.remember(
        "triton", lambda: layout.measure(edges, size, size, runtime.tuning_on(edges.device))
    )


def _layout(structure: Structure, transposed: bool) -> layout.Layout:
    sources, targets = structure.edges.unbind()[:: -1 if transposed else 1]
    return structure.memo.remember(
        ("triton layout", transposed),
        lambda: layout.small_layout(sources, targets, _lengths(structure)[transposed]),
    )


def _ordered_weight(adjacency: Adjacency, transposed: bool) -> Tensor | None:
    weight = adjacency.weight
    if weight is None:
        return None

    def build() -> Tensor:
        return weight.detach().index_select(0, _layout(adjacency.structure, transposed).edge_ids)

    if not weight.is_cuda:
        return adjacency.memo.remember(("triton", transposed), build)
    # The result is ready only in the order of its own stream, and a captured one only on replay.
    if torch.cuda.is_current_stream_capturing():
        return build()
    stream = torch.cuda.current_stream(weight.device).cuda_stream
    return adjacency.memo.remember(("triton", transposed, stream), build)


def _matrix(operator: Operator) -> tuple[Operator, layout.Layout, Tensor | None]:
    adjacency, transposed = operator.adjacency, operator.transposed
    return (
        operator,
        _layout(adjacency.structure, transposed),
        _ordered_weight(adjacency, transposed),
    )


def prepare(structure: Structure) -> None:
    lengths, tuning = _lengths(structure), runtime.tuning_on(structure.edges.device)
    if structure.edges.shape[1] >= tuning.small_edges:
        for transposed, built in enumerate(layout.large_layouts(structure.edges, lengths, tuning)):
            structure.memo["triton layout", bool(transposed)] = built


def degrees(adjacency: Adjacency) -> Tensor:
    counts = _lengths(adjacency.structure)[0].degree.double()
    if adjacency.weight is None or len(counts) == 0:
        return counts
    ones = torch.ones_like(counts)
    operator = Operator(adjacency, False, 1.0, ones, ones, torch.zeros_like(ones))
    return step(operator, ones[:, None]).out[:, 0]


def iterate(
    operator: Operator, x: Tensor, coefficients: Sequence[float], eps: float | None
) -> StepResult:
    return StepResult(*run_iteration(*_matrix(operator), x, coefficients, eps))


def step(
    operator: Operator,
    z: Tensor,
    *,
    affine: Tensor | None = None,
    sums: Tensor | None = None,
    h: Tensor | None = None,
    h_gain: float = 1.0,
    epilogue: MomentsOf | DotsWith | None = None,
    out: Tensor | None = None,
) -> StepResult:
    fused = Epilogue()
    if isinstance(epilogue, MomentsOf):
        fused = Epilogue(eps=epilogue.eps, power=epilogue.power)
    elif isinstance(epilogue, DotsWith):
        fused = Epilogue(other=epilogue.x, other_mean=epilogue.mean)
    out = torch.empty_like(z) if out is None else out
    stats, centered_sums = run_step(
        *_matrix(operator),
        runtime.aligned(z),
        out,
        z.shape[1],
        fused,
        affine=affine,
        sums=sums,
        h=h,
        h_gain=h_gain,
    )
    return StepResult(out, stats, centered_sums)


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    return gather.column_sums(x, weights, groups.ids, groups.size, affine)


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    return edge_kernels.edge_dots(edges, at_target, at_source)


def dropout_scales(seed: Tensor, stream: int, count: int, p: float, dtype: torch.dtype) -> Tensor:
    return edge_kernels.dropout_scales(seed, stream, count, p, dtype)


def moments(x: Tensor, eps: float) -> Tensor:
    return row_stats(x, eps=eps)


def row_dots(grad: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return row_stats(grad, other=x, other_mean=mean)


def affine(
    x: Tensor,
    affine: Tensor,
    *,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    total: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = torch.empty_like(x) if out is None else out
    apply_affine(x, affine, out, grad, grad_scale, total)
    return out


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    return norm_summary.summarize(moments, groups.ids, groups.size)


def forward_affine(norm: Norm) -> Tensor:
    e, gamma, _, shift = norm.options
    return norm_affine.forward_affine(norm.moments, norm.summary, norm.groups.ids, e, gamma, shift)


def summarize_grad(norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
    _, gamma, _, shift = norm.options
    return norm_summary.summarize_grad(
        norm.moments, norm.summary, norm.groups.ids, affine, dots, gamma, shift
    )


def backward_affine(norm: Norm, affine: Tensor, dots: Tensor, shared: Tensor, width: int) -> Tensor:
    e, gamma, _, shift = norm.options
    return norm_affine.backward_affine(
        norm.moments, norm.summary, norm.groups.ids, affine, dots, shared, width, e + gamma, shift
    )
