"""gf.dropout and FusedDropout, alone: values, gradients and arguments."""

import pickle

import pytest
import torch
from torch.nn import functional

import graphfuse as gf
from graphfuse._ops.dropout.spec import ACTIVATIONS
from support import DTYPES, assert_close, check_against_reference, seeded

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def by_torch(x, activation):
    return x if activation is None else getattr(functional, activation)(x)


@each_activation
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_reference(device, dtype, activation):
    x = (2 * torch.randn(37, 47)).to(device, dtype)
    check_against_reference(seeded(lambda lib, x: lib.dropout(x, 0.3, activation=activation)), x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (127,), (128,), (2, 3, 5, 7), (70_001,)])
def test_any_shape(device, shape):
    x = torch.randn(shape, device=device)
    check_against_reference(seeded(lambda lib, x: lib.dropout(x, 0.3, activation="elu")), x)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_are_torchs_to_rounding_at_every_magnitude(device, activation):
    sizes = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 12, 1200)])
    x = torch.cat([sizes, -sizes]).to(device).requires_grad_()
    exact = x.detach().double().requires_grad_()
    out, expected = gf.dropout(x, 0.0, activation=activation), by_torch(exact, activation)
    if activation == "elu":  # torch 2.4 takes exp(x) - 1, which is 0 for the smallest of these
        expected = exact.where(exact > 0, exact.clamp(max=0).expm1())
    # GELU's negative tail is a difference of numbers near 1, in torch too.
    floor = 1e-6 * exact.abs().clamp(max=1) if activation == "gelu" else 0
    assert ((out - expected).abs() <= 1e-6 * expected.abs() + floor).all()
    (found,), (wanted,) = (
        torch.autograd.grad(out.sum(), x),
        torch.autograd.grad(expected.sum(), exact),
    )
    assert (found - wanted).abs().max() < 1e-6


@each_activation
@pytest.mark.parametrize("p", [0.5, 1.0])
def test_nan_and_inf_spread_as_in_the_reference(device, activation, p):
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0, -1.0], device=device)
    x, grad = torch.cartesian_prod(special, special).repeat(4, 1).T
    if (
        activation == "elu"
    ):  # torch's own gradient at NaN differs between its vector and scalar code
        x = x.nan_to_num(2.0, torch.inf, -torch.inf)
    call = seeded(lambda lib, x: lib.dropout(x, p, activation=activation))
    check_against_reference(call, x, grad=grad)


def test_the_result_is_zero_or_rescaled(device):
    out = gf.dropout(torch.full((1000,), 3.0, device=device), 0.25)
    assert out.unique().tolist() == [0.0, 4.0]


@each_activation
def test_p_of_one_gives_zeros(device, activation):
    x = torch.randn(300, device=device, requires_grad=True)
    out = gf.dropout(x, 1.0, activation=activation)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), x)[0].any()


def test_p_of_zero_and_evaluation_return_x_and_draw_nothing():
    x, state = torch.ones(4, 3), torch.get_rng_state()
    assert gf.dropout(x, 0.0) is x
    assert gf.dropout(x, 0.5, training=False) is x
    assert gf.FusedDropout().eval()(x) is x
    gf.FusedDropout(activation="relu").eval()(x)
    gf.FusedResNorm(activation="relu", dropout=0.5).eval()(x)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("activation", "saved"), [(None, [1]), ("relu", [1, 188]), ("elu", [1, 6000])]
)
def test_no_mask_is_saved(activation, saved):
    x, sizes = torch.randn(100, 60, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        gf.dropout(x, activation=activation)
    assert sorted(sizes) == saved


@each_activation
def test_in_place_writes_to_x_and_has_the_same_gradient(activation):
    def call(lib, x):
        inner = (x * 2).T
        out = lib.dropout(inner, 0.3, inplace=lib is gf, activation=activation)
        assert (out is inner) == (lib is gf)
        return out

    check_against_reference(seeded(call), torch.randn(9, 5))


@each_activation
def test_the_result_may_be_changed_in_place(activation):
    call = seeded(lambda lib, x: lib.dropout(x, 0.3, activation=activation).mul_(2))
    check_against_reference(call, torch.randn(9, 5))


@each_activation
def test_second_derivatives(activation):
    x = torch.randn(11, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(seeded(lambda x: gf.dropout(x, activation=activation)), x)


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_bad_probability_is_refused_by_name_even_in_evaluation(p):
    x = torch.ones(3, 2)
    for refused in (lambda: gf.dropout(x, p, training=False), lambda: gf.FusedDropout(p)):
        with pytest.raises(ValueError, match=r"^p must lie in \[0, 1\]"):
            refused()
    for refused in (lambda: gf.resnorm(x, dropout=p), lambda: gf.FusedResNorm(dropout=p)):
        with pytest.raises(ValueError, match=r"^dropout must lie in \[0, 1\]"):
            refused()


@pytest.mark.parametrize("activation", ["swish", "ReLU", torch.relu, torch.nn.ReLU(), True])
def test_an_unknown_activation_is_refused_by_name(activation):
    x, options = torch.ones(3, 2), {"activation": activation}
    for make in (gf.FusedDropout, gf.FusedResNorm):
        with pytest.raises(ValueError, match=r"activation must be one of .*'gelu', got"):
            make(**options)
    for function in (gf.dropout, gf.resnorm, gf.reference.dropout, gf.reference.resnorm):
        with pytest.raises(ValueError, match=r"activation must be one of .*'gelu', got"):
            function(x, **options)


def test_what_is_not_a_dense_float_tensor_is_refused():
    for x in (torch.ones(3, dtype=torch.int64), torch.eye(3).to_sparse(), [1.0]):
        with pytest.raises(TypeError, match="x must be"):
            gf.dropout(x)


def test_the_module_is_a_dropout_that_pickles():
    module = pickle.loads(pickle.dumps(gf.FusedDropout(0.25, activation="gelu")))
    assert isinstance(module, torch.nn.Dropout)
    assert repr(module) == "FusedDropout(p=0.25, inplace=False, activation='gelu')"
    x = torch.randn(50)
    assert torch.equal(seeded(module)(x), seeded(gf.dropout)(x, 0.25, activation="gelu"))
    assert_close(module.eval()(x), functional.gelu(x))


def test_symbolic_tracing_keeps_the_switch_between_training_and_evaluation():
    traced, x = torch.fx.symbolic_trace(torch.nn.Sequential(gf.FusedDropout())), torch.ones(99)
    assert not traced(x).all()
    assert traced.eval()(x).all()


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_the_module_leaves_to_torch_what_the_kernels_cannot_take():
    ours, torchs = gf.FusedDropout(), torch.nn.Dropout()
    x = torch.randn(40)
    nested = torch.nested.nested_tensor([x, x[:9]])
    assert torch.equal(seeded(ours)(nested).values(), seeded(torchs)(nested).values())
    gradients = [seeded(torch.func.grad(lambda x, m=m: m(x).sum()))(x) for m in (ours, torchs)]
    assert torch.equal(*gradients)
    with pytest.warns(UserWarning, match="runs unfused"):
        scripted = torch.jit.script(gf.FusedDropout(activation="relu"))
    assert torch.equal(seeded(scripted)(x), seeded(torchs)(x.relu()))


def test_the_module_keeps_the_strides_that_a_later_view_needs():
    x = torch.randn(5, 7, requires_grad=True)
    out, expected = seeded(gf.FusedDropout(0.3))(x.t()), seeded(gf.dropout)(x.t(), 0.3)
    assert torch.equal(out.t().view(-1), expected.t().flatten())
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (out, expected)))


def test_a_residual_may_be_added_in_place_after_a_relu(device):
    """As in `z += F.dropout(F.relu(z))`."""

    def call(lib, x):
        z = x * 1
        branch = lib.dropout(z, 0.3, activation="relu")
        return z.add_(branch) if lib is gf else z + branch

    check_against_reference(seeded(call), torch.randn(37, 47, device=device))
