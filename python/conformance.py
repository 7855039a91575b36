"""mypy checks each back end against its op's contract here. Nothing imports this module."""

from graphfuse._graph import cpp, plain, structure
from graphfuse._ops.aggregate import cpp as aggregate_cpp
from graphfuse._ops.aggregate.spec import AggregateKernels
from graphfuse._ops.attention import cpp as attention_cpp
from graphfuse._ops.attention import plain as attention_plain
from graphfuse._ops.attention.spec import AttentionKernels
from graphfuse._ops.dropout import cpp as dropout_cpp
from graphfuse._ops.dropout import plain as dropout_plain
from graphfuse._ops.dropout.spec import DropoutKernels
from graphfuse._ops.edge_softmax import cpp as edge_softmax_cpp
from graphfuse._ops.edge_softmax import plain as edge_softmax_plain
from graphfuse._ops.edge_softmax.spec import EdgeSoftmaxKernels
from graphfuse._ops.norm import cpp as norm_cpp
from graphfuse._ops.norm import plain as norm_plain
from graphfuse._ops.norm.spec import NormKernels
from graphfuse._ops.propagate import cpp as propagate_cpp
from graphfuse._ops.propagate import plain as propagate_plain
from graphfuse._ops.propagate.spec import PropagateKernels
from graphfuse._ops.spmm import cpp as spmm_cpp
from graphfuse._ops.spmm import plain as spmm_plain
from graphfuse._ops.spmm.spec import SpmmKernels
from graphfuse_triton import (
    aggregate,
    attention,
    dropout,
    edge_softmax,
    graph,
    norm,
    propagate,
    spmm,
)

GRAPH: list[structure.GraphKernels] = [cpp, plain, graph]
AGGREGATE: list[AggregateKernels] = [aggregate_cpp, aggregate]
ATTENTION: list[AttentionKernels] = [attention_cpp, attention_plain, attention]
DROPOUT: list[DropoutKernels] = [dropout_cpp, dropout_plain, dropout]
EDGE_SOFTMAX: list[EdgeSoftmaxKernels] = [edge_softmax_cpp, edge_softmax_plain, edge_softmax]
NORM: list[NormKernels] = [norm_cpp, norm_plain, norm]
PROPAGATE: list[PropagateKernels] = [propagate_cpp, propagate_plain, propagate]
SPMM: list[SpmmKernels] = [spmm_cpp, spmm_plain, spmm]
