"""`EdgeSoftmaxKernels` in Triton.

Each target's peak and sums are those of `gat` on a graph whose sources are the edges. A second
launch then streams through the edges in the caller's order.
"""

import triton.language as tl
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.attention.spec import Inputs, Settings

from ..attention.edges import load_numbers, load_pair, store_operand
from ..attention.online_softmax import attend
from ..attention.problem import Problem
from ..core import runtime
from ..graph import csr_and_weights

_AS_GIVEN = Settings("gat", 1.0, 0.0, None, 0.0, None)  # a slope of 1 leaves a score as it is


@runtime.kernel("score", "grad", "out")
def edge_softmax_kernel(
    score: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    stats: tl.tensor,  # [T, H, 2], as in `Kept`
    means: tl.tensor,  # [T, H]: the sum of p grad
    num_scores: tl.int64,
    first_program: tl.int64,
    HEADS: tl.constexpr,
    SCORES: tl.constexpr,
) -> None:
    REAL: tl.constexpr = stats.dtype.element_ty
    at = (tl.program_id(0).to(tl.int64) + first_program) * SCORES + tl.arange(0, SCORES)
    live = at < num_scores
    row = tl.load(targets + at // HEADS, live, 0).to(tl.int64) * HEADS + at % HEADS
    peak, inverse = load_pair(stats + 2 * row, live)
    found = tl.exp(load_numbers(score, at, live, REAL) - peak) * inverse
    if grad is not None:
        found *= load_numbers(grad, at, live, REAL) - tl.load(means + row, live, 0.0)
    store_operand(out, at, live, None, found, 1)


def softmax(adjacency: Adjacency, score: Tensor, grad: Tensor | None) -> Tensor:
    out, structure = score.new_empty(score.shape), adjacency.structure
    if out.numel() == 0:
        return out
    # Forward has no use for a weighted sum. Taking that of the scores lets it share the kernel.
    messages = (score if grad is None else grad)[:, :, None]
    no_target: Tensor = None  # type: ignore[assignment]
    problem = Problem(Inputs(messages, score, no_target, None, None, None), _AS_GIVEN)
    shape = (structure.size[1], problem.heads)
    means, stats = problem.empty(*shape), problem.empty(*shape, 2)
    layout, _ = csr_and_weights(Adjacency.of(structure), False)
    by_edge = layout._replace(
        rows=layout.rows._replace(neighbours=layout.edge_ids),
        pieces=layout.pieces and layout.pieces._replace(neighbours=layout.edge_ids),
    )
    attend(problem, by_edge, kept_out=means, stats=stats)

    tile = runtime.tile_for("stream", score, score.numel())
    runtime.launch_in_parts(
        edge_softmax_kernel,
        tile.grid(score.numel(), 1)[0],
        score.device,
        score=score,
        grad=grad,
        out=out,
        targets=structure.edges[1].contiguous(),
        stats=stats,
        means=means,
        num_scores=score.numel(),
        HEADS=problem.heads,
        SCORES=tile.rows,
        **tile.options,
    )
    return out
