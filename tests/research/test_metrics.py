import itertools
import math

import pytest
import torch

from graphfuse import metrics

N = 23


@pytest.fixture
def case():
    """Features, classes, a messy edge list, and its clean adjacency. The last node is isolated."""
    torch.manual_seed(0)
    edge_index = torch.randint(N - 1, (2, 60))
    edge_index = torch.cat([edge_index, edge_index[:, :5], torch.tensor([[3], [3]])], dim=1)
    adjacency = torch.zeros(N, N, dtype=torch.float64)
    adjacency[edge_index[0], edge_index[1]] = adjacency[edge_index[1], edge_index[0]] = 1
    x = torch.randn(N, 4, dtype=torch.float64)
    return x, torch.randint(4, (N,)), edge_index, adjacency.fill_diagonal_(0)


def test_smoothness_score_is_the_papers_sum_over_neighbours(case):
    x, _, _, adjacency = case
    scaled = x / (1 + adjacency.sum(1, keepdim=True)).sqrt()
    expected = (adjacency * torch.cdist(scaled, scaled) ** 2).sum() / 2
    assert metrics.smoothness_score(x, adjacency.nonzero().T) == pytest.approx(float(expected))


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_smoothness_ratios_match_all_pairs(case, offset, dtype):
    x, _, edge_index, adjacency = case
    distances = {0: [], 1: []}
    for i, j in itertools.combinations(range(N), 2):
        distances[int(adjacency[i, j])].append(float((x[i] - x[j]).square().sum()))
    far, near = (sum(values) / len(values) for values in distances.values())
    ratios = metrics.smoothness_ratios(x + offset, edge_index.to(dtype))
    assert ratios == pytest.approx((near / (near + far), far / (near + far)))


def test_smoothness_ratios_of_equal_rows_are_nan(case):
    x = torch.full((N, 3), 0.1, dtype=torch.float64)
    assert all(map(math.isnan, metrics.smoothness_ratios(x, case[2])))


def test_a_large_graph_needs_no_square_matrix():
    nodes = 200_000  # N x N in float64 would be 320 GB
    path = torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])
    x = (torch.arange(nodes) % 2).float()[:, None]
    assert metrics.smoothness_ratios(x, path).m_smooth == pytest.approx(2 / 3, rel=1e-4)


def test_intra_class_rate(case):
    _, y, edge_index, adjacency = case
    expected = (adjacency * (y[:, None] == y)).sum(1) / adjacency.sum(1)
    assert expected[-1].isnan()
    rate = metrics.intra_class_rate(y, edge_index)
    torch.testing.assert_close(rate, expected.float(), equal_nan=True)


@pytest.mark.parametrize("as_mask", [False, True])
def test_accuracy_by_degree(case, as_mask):
    logits, y, edge_index, adjacency = case
    mask, degree = torch.arange(N) % 5 != 0, adjacency.sum(1).int().tolist()
    expected = []
    for low, high in ((0, 2), (3, 5), (6, 99)):
        ids = [i for i in range(N) if mask[i] and low <= degree[i] <= high]
        right = sum(int(logits[i].argmax() == y[i]) for i in ids)
        degrees = [degree[i] for i in ids]
        expected.append((min(degrees), max(degrees), len(ids), pytest.approx(right / len(ids))))
    nodes = mask if as_mask else mask.nonzero()[:, 0]
    assert metrics.accuracy_by_degree(logits, y, edge_index, nodes, bounds=(2, 5, 99)) == expected


def test_accuracy_by_nstd(case):
    logits, y, _, _ = case
    nstd = [float((row - row.mean()).square().mean().sqrt()) for row in logits]
    order = sorted(range(2, N), key=nstd.__getitem__)
    groups = metrics.accuracy_by_nstd(logits, y, torch.arange(2, N), groups=3)
    for group, ids in zip(groups, (order[:7], order[7:14], order[14:]), strict=True):
        right = sum(int(logits[i].argmax() == y[i]) for i in ids)
        assert group == pytest.approx((nstd[ids[0]], nstd[ids[-1]], 7, right / 7))


def test_accuracy_with_several_tasks():
    logits = torch.tensor([[1.0, -1.0], [2.0, 3.0]])
    assert metrics.accuracy(logits, torch.tensor([[1, 1], [1, 1]])) == 0.75


def test_labels_are_read_as_train_reads_them():
    logits, y = torch.eye(7), torch.arange(7)
    assert metrics.accuracy(logits, y.where(y < 3, -1)) == 1
    assert metrics.accuracy(logits, y.where(y < 3, -100)[:, None]) == 1
    assert metrics.accuracy(logits - 2, logits.roll(1, 0)) == 0
    rates = metrics.intra_class_rate(
        torch.tensor([0, 0, -1, -1]), torch.tensor([[0, 1, 2], [1, 2, 3]])
    )
    assert rates.nan_to_num(-1).tolist() == [1, 1, -1, -1]


def test_labels_that_are_no_classes_are_refused():
    with pytest.raises(ValueError, match="0 or 1, or NaN for none, but one is -1"):
        metrics.roc_auc(torch.rand(3, 1), torch.tensor([[-1], [0], [1]]))
    with pytest.raises(ValueError, match=r"classes, but one is 0\.5"):
        metrics.accuracy(torch.eye(2), torch.tensor([0.5, 1]))


@pytest.mark.parametrize("y", [torch.zeros(2), torch.zeros(2, 3)], ids=["classes", "tasks"])
def test_accuracy_does_not_hide_nan(y):
    assert torch.tensor(metrics.accuracy(torch.full((2, 3), torch.nan), y)).isnan()


@pytest.mark.parametrize("shape", [(N,), (N, 1)])
def test_nodes_with_a_nan_label_are_left_out(case, shape):
    logits, y, edge_index, adjacency = case
    known = torch.arange(N) % 3 != 0
    partial = y.float().where(known, torch.nan).view(shape)
    logits[0] = torch.nan
    right = int((logits.argmax(1) == y)[known].sum())
    assert metrics.accuracy(logits, partial) == right / int(known.sum())
    assert metrics.accuracy_by_nstd(logits, partial) == metrics.accuracy_by_nstd(logits, y, known)
    by_degree = metrics.accuracy_by_degree(logits, y, edge_index, known)
    assert metrics.accuracy_by_degree(logits, partial, edge_index) == by_degree
    among_known = (adjacency * known * known[:, None]).nonzero().T
    rates = metrics.intra_class_rate(partial, edge_index), metrics.intra_class_rate(y, among_known)
    torch.testing.assert_close(*rates, equal_nan=True)


def test_each_task_is_scored_on_its_own_labels():
    logits = torch.tensor([[1.0, -1, 1], [2, 3, 1], [-1, torch.nan, 1]])
    y = torch.tensor([[1, 0, torch.nan], [0, 1, torch.nan], [1, torch.nan, torch.nan]])
    assert metrics.accuracy(logits, y) == pytest.approx((1 / 3 + 1) / 2)
    assert metrics.roc_auc(logits, y) == (0 + 1) / 2
    assert metrics.accuracy(logits[:, :1], y[:, :1]) == 1 / 3


def test_roc_auc_counts_ties_as_half_and_skips_one_sided_tasks():
    torch.manual_seed(0)
    logits, y = torch.randint(5, (40, 4)).float(), torch.randint(2, (40, 4))
    y[:, 3] = 1
    areas = []
    for scores, labels in zip(logits.T[:3], y.T[:3], strict=True):
        gaps = scores[labels == 1][:, None] - scores[labels == 0]
        areas.append(float((gaps.sign().mean() + 1) / 2))
    assert metrics.roc_auc(logits, y) == pytest.approx(sum(areas) / 3)


X, Y, EDGE = torch.eye(3), torch.arange(3), torch.tensor([[0], [1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.smoothness_ratios(X, EDGE + 2), "there are 3 nodes"),
        (lambda: metrics.smoothness_ratios(X, EDGE[:, :0]), "linked and unlinked"),
        (lambda: metrics.smoothness_ratios(X[0], EDGE), r"must be \[N, D\]"),
        (lambda: metrics.intra_class_rate(Y, EDGE.T), r"must be \[2, E\]"),
        (lambda: metrics.accuracy(X, Y[:2, None]), "one class per node"),
        (lambda: metrics.accuracy(X[:, :1], Y % 2), "one logit per binary task"),
        (lambda: metrics.accuracy_by_degree(X, Y, EDGE, bounds=(2, 1)), "must increase"),
        (lambda: metrics.roc_auc(X, torch.ones(3, 3)), "positive and a negative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("empty", [0, -1, math.nan])
def test_a_one_hot_row_without_a_class_has_no_label(empty):
    y = torch.eye(4).repeat(2, 1)
    logits = torch.cat([y[:2], y[2:].roll(1, 1)])
    y[-2:] = empty
    assert metrics.accuracy(logits, y) == pytest.approx(2 / 6)


@pytest.mark.parametrize(("y", "classes"), [([-1, -1, 1], 2), ([-1, 0, 1], 3), ([-2, -1, 0], 3)])
def test_a_negative_label_that_may_be_a_class_is_refused(y, classes):
    with pytest.raises(ValueError, match="may be a class, or stand for none"):
        metrics.accuracy(torch.randn(3, classes), torch.tensor(y))


def test_classes_of_minus_one_and_one_have_no_intra_class_rate():
    with pytest.raises(ValueError, match="may be a class, or stand for none"):
        metrics.intra_class_rate(torch.tensor([-1, 1, 1]), torch.tensor([[0, 1], [1, 2]]))
