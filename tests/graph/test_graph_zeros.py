"""Stored zeros and duplicates in sparse matrices."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import graphfuse as gf
from support import assert_close

HALVES = torch.full((2, 2), 0.5)


def with_zero_diagonal():
    return scipy.sparse.csr_array(([0.0, 1, 1, 0], [0, 1, 0, 1], [0, 2, 4]))


MATRICES = {
    "csr": with_zero_diagonal,
    **{
        form: lambda form=form: with_zero_diagonal().asformat(form)
        for form in ("csc", "coo", "lil", "dok", "dia")
    },
    "bsr": lambda: scipy.sparse.bsr_array(np.array([[0, 1.0], [1, 0]]), blocksize=(2, 2)),
    "cancelling coo": lambda: scipy.sparse.coo_array(
        ([2.0, 1, 1, -2], ([0, 0, 1, 0], [0, 1, 0, 0]))
    ),
    "cancelling csr": lambda: scipy.sparse.csr_array(([2, 1, -2, 1], [0, 1, 0, 0], [0, 3, 4])),
    "boolean duplicates": lambda: scipy.sparse.coo_array(([True] * 3, ([0, 1, 1], [1, 0, 0]))),
}


@pytest.mark.parametrize("build", MATRICES.values(), ids=MATRICES)
@pytest.mark.parametrize("lib", [gf, gf.reference])
def test_equal_scipy_matrices_give_equal_results(build, lib):
    matrix = build()
    for graph in (matrix, matrix, gf.Graph(matrix)):
        assert_close(lib.propagate(torch.eye(2), graph), HALVES)
    assert matrix.nnz == build().nnz


def test_new_weights_refer_to_the_nonzero_entries():
    graph, weight = gf.Graph(with_zero_diagonal(), self_loops=False), torch.tensor([2.0, 3])
    for copy in (graph, pickle.loads(pickle.dumps(graph))):
        assert copy.num_edges == 2
        assert gf.spmm(copy.with_weights(weight), torch.eye(2)).tolist() == [[0, 2], [3, 0]]
        with pytest.raises(ValueError, match=r"must have shape \[2\]"):
            copy.with_weights(torch.ones(4))


@pytest.mark.parametrize("learnt", [False, True])
def test_a_zero_in_a_torch_matrix_is_an_edge_whether_or_not_it_is_learnt(learnt):
    values = torch.tensor([0.0, 1, 1, 0], requires_grad=learnt)
    matrix = torch.sparse_coo_tensor([[0, 0, 1, 1], [0, 1, 0, 1]], values, check_invariants=True)
    out = gf.propagate(torch.eye(2), matrix)
    assert_close(out, 1 - torch.eye(2))
    if learnt:
        assert_close(torch.autograd.grad(out[0, 0], values)[0], torch.tensor([1.0, 0, 0, 0]))
