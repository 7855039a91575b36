"""Getting along with torch: its private names, its versions, its tracers and its threads.

If torch drops a private name, a slower stand-in takes its place. Without one, its use raises.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

P = ParamSpec("P")
T = TypeVar("T")
_PLAIN = (Tensor, torch.nn.Parameter)


def _private(path: str, stand_in: object = None) -> Any:
    def missing(*_: object) -> NoReturn:
        raise RuntimeError(f"this needs torch.{path}, which torch {torch.__version__} lacks")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return missing if stand_in is None else stand_in


below_autograd = _private("_C._AutoDispatchBelowAutograd")
assert_on_device = _private("_assert_async")
is_graph_retained = _private("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_backward_task = _private("_C._current_graph_task_id", lambda: -1)
is_vmap_or_grad_active = _private("_C._are_functorch_transforms_active", lambda: False)
_is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
core_library = _private("_C.__file__", "")
stored_indices, stored_values = _private("Tensor._indices"), _private("Tensor._values")
_count_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_innermost_mode = _private("utils._python_dispatch._get_current_dispatch_mode", lambda: None)
_without_innermost_mode = _private("utils._python_dispatch._pop_mode_temporarily")
_without_modes = _private("utils._python_dispatch._disable_current_modes")
_has_storage = _private("_C._has_storage", lambda _: False)
_FakeTensor = _private("_subclasses.FakeTensor", ())
_raw_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
_GLOBAL_HOOKS = [
    _private(f"nn.modules.module._global_{kind}_hooks", [None])
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
_PROXY_KEY = _private("_C._TorchDispatchModeKey.PROXY", ())
_mode_for = _private("_C._get_dispatch_mode", lambda _: None)
_early_mode_for = _private("_ops._get_dispatch_mode_pre_dispatch", lambda _: None)
DispatchMode = _private("utils._python_dispatch.TorchDispatchMode", object)
without_storage = _private("Tensor._make_wrapper_subclass")
# Until this is called, a tensor from a weak reference may not count Python among its holders.
reclaim = _private("Tensor._fix_weakref", lambda _: None)
without_subclass_functions = _private("_C.DisableTorchFunctionSubclass")
leaves_of, map_leaves = _private("utils._pytree.tree_leaves"), _private("utils._pytree.tree_map")
_function_modes = _private("overrides._get_current_function_mode_stack", lambda: [None])
_has_forward_gradients = _private("_C._is_fwd_grad_enabled", lambda: False)
_innermost_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", False)
no_torch_function = _private("_C._disabled_torch_function_impl")
NOT_CAPTURABLE = [tag] if (tag := getattr(torch.Tag, "cudagraph_unsafe", None)) else []


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active."""
    return is_vmap_or_grad_active() or getattr(forward_ad, "_current_level", -1) >= 0


def values_are_hidden() -> bool:
    """Whether tensors may be stand-ins, whose values only the op that gets them can read."""
    return torch.compiler.is_compiling() or is_transformed() or _is_under_make_fx()


def _is_under_make_fx() -> bool:
    return _PROXY_KEY != () and bool(_mode_for(_PROXY_KEY) or _early_mode_for(_PROXY_KEY))


def is_capturing(x: Tensor) -> bool:
    """Whether work on x goes into a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def is_traced(x: Tensor) -> bool:
    """Whether this call is being recorded, so that nothing may be served from a cache."""
    return values_are_hidden() or _is_tracing() or isinstance(x, _FakeTensor) or x.is_meta


def is_exporting_onnx() -> bool:
    """Both ONNX exporters trace the call, and tracing is far quicker to rule out."""
    return (torch.compiler.is_compiling() or _is_tracing()) and _in_onnx_export()


def is_exporting_without_dynamo() -> bool:
    """Such an export puts stand-ins in the place of a module's Parameters, but nowhere else."""
    is_traced_by_torch = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    return is_traced_by_torch and not is_exporting_onnx()


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a tracer, a mode or a kind of tensor expects to see a call as a registered op."""
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or not _has_storage(x) or x.is_meta):
            return True
    if torch.overrides.has_torch_function_unary(tensors[0]) and _has_foreign_mode():
        return True
    return bool(_count_dispatch_modes() or is_transformed() or _is_tracing())


class OwnMode(torch.overrides.TorchFunctionMode):
    """A mode of graphfuse's, which need not see graphfuse's ops."""


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    return _without_modes() if _count_dispatch_modes() else contextlib.nullcontext()


def is_in_mode(kind: type[OwnMode]) -> bool:
    return any(isinstance(mode, kind) for mode in _function_modes())


def _has_foreign_mode() -> bool:
    return not all(isinstance(mode, OwnMode) for mode in _function_modes())


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether ops on these tensors are simply run, with no tracer, mode or subclass to see them."""
    return not (torch.compiler.is_compiling() or needs_dispatcher(*tensors))


def is_batched(grad: Tensor | None) -> bool:
    """Whether it stands for many gradients, as under `is_grads_batched`."""
    return grad is not None and not _has_storage(grad)


def is_in_memory(x: Tensor) -> bool:
    """Whether x is just what lies at its address, and no tracer expects to see it being read."""
    return not needs_dispatcher(x) and not x.is_neg() and x.data_ptr() != 0


def is_recorded() -> bool:
    """Whether a compiler or a trace records this call, so that it cannot check any value."""
    return torch.compiler.is_compiling() or _is_tracing()


def tracks_gradients(*tensors: Tensor | None) -> bool:
    """Whether an op should keep extra outputs for backward.

    torch.jit.trace runs a call again under no_grad and wants the same op, so it keeps none.
    """
    is_tracked = torch.is_grad_enabled() and not torch.jit.is_tracing()
    return is_tracked and any(x is not None and x.requires_grad for x in tensors)


def may_be_optimized(x: Tensor) -> bool:
    """Whether x is a Parameter, another leaf that needs a gradient, or a view of such a leaf."""
    base = getattr(x, "_base", None)
    root = x if base is None else base
    return isinstance(x, torch.nn.Parameter) or (x.requires_grad and root.is_leaf)


def is_in_backward() -> bool:
    """Whether autograd is running, so that a forward pass now is a checkpoint's recomputation."""
    return not torch.compiler.is_compiling() and _backward_task() != -1


def saved_tensors_hooks() -> object:
    """The innermost ones, or None. If torch cannot tell which, no two answers are equal."""
    if _innermost_hooks:
        return _innermost_hooks(True)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return object()


def may_be_replayed() -> bool:
    """Whether this is a checkpoint or a reversible block, in its first run or in its second.

    The grad mode would not tell, since a Function's forward may turn it on. But torch turns off
    forward-mode AD there, and otherwise only in inference mode.
    """
    is_in_function = not _has_forward_gradients() and not torch.is_inference_mode_enabled()
    return is_in_function or is_in_backward() or saved_tensors_hooks() is not None


def version_of(x: Tensor) -> int:
    """What an edit in place raises. An inference tensor has no such count."""
    return 0 if x.is_inference() else x._version


def stream_of(device: torch.device) -> Hashable:
    """A GPU's stream. Equal only for work that is done in order, which a capture's is not."""
    return object() if torch.cuda.is_current_stream_capturing() else _raw_stream(device.index)


def autograd_function(
    name: str, forward: Callable[..., object], backward: Callable[..., object]
) -> Callable[..., Sequence[Tensor]]:
    """A new Function's `apply`, less a wrapper that matters only where `needs_dispatcher` holds."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def matmul_precision() -> object:
    """The setting for float32. From torch 2.9 on, the old way to ask for it may raise."""
    matmuls = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    if torch.__version__ < "2.9":
        return torch.get_float32_matmul_precision()
    return [getattr(matmul, "fp32_precision", None) for matmul in matmuls]


def true_positions(mask: Tensor, count: int) -> Tensor:
    """`nonzero` for a known count, which spares a GPU the wait from torch 2.7 on."""
    is_static = mask.is_cpu or (mask.is_cuda and torch.__version__ >= "2.7")
    return (torch.nonzero_static(mask, size=count) if is_static else mask.nonzero())[:, 0]


def read_all(scalars: list[Tensor]) -> list[int]:
    """In one wait for the device. Under torch.func, new tensors have no storage for `tolist`."""
    return list(map(int, scalars)) if is_vmap_or_grad_active() else torch.stack(scalars).tolist()


def has_own_ops(x: object) -> bool:
    """Whether x is a tensor that implements torch's ops itself, as a DTensor does."""
    if type(x) in _PLAIN or not isinstance(x, Tensor) or is_traced(x):
        return False
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_an_extensions_op(function: object) -> bool:
    home = getattr(function, "__module__", None) or ""
    return home.startswith("torch._ops.") and home != "torch._ops.aten"


def has_global_hooks() -> bool:
    """Whether every module's calls are hooked."""
    return sum(map(len, _GLOBAL_HOOKS)) > 0


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        getattr(module, "_forward_pre_hooks", True)
        or getattr(module, "_forward_hooks", True)
        or getattr(module, "_backward_pre_hooks", True)
        or getattr(module, "_backward_hooks", True)
    )


# graphfuse may be imported only after the fork.
_is_forked = bool(multiprocessing.parent_process()) and (
    multiprocessing.get_start_method(allow_none=True) == "fork"
)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_is_forked=True))


def on_one_thread_if_forked(function: Callable[P, T]) -> Callable[P, T]:
    """In a forked child, even a small torch op could wait for the parent's OpenMP threads."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _is_forked or (threads := torch.get_num_threads()) == 1:
            return function(*args, **kwargs)
        try:
            torch.set_num_threads(1)
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)

    return call


def fills_a_cache(function: Callable[P, T]) -> Callable[P, T]:
    """For work that a second call may skip. It is safe after a fork, too.

    Selective checkpointing wants a second run to repeat the first one's ops, so it sees none here.
    """
    guarded = on_one_thread_if_forked(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        mode = _innermost_mode() if _count_dispatch_modes() else None
        if type(mode).__module__ != "torch.utils.checkpoint" or values_are_hidden():
            return guarded(*args, **kwargs)
        with _without_innermost_mode():
            return call(*args, **kwargs)

    return call


# `constant_when_compiled` is `torch.compiler.assume_constant_result`, and `untraced` is
# `torch.compiler.disable`. Torch's own would import Dynamo and Triton, which takes seconds.


def constant_when_compiled(function: Callable[P, T]) -> Callable[P, T]:
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def may_recompute_anything() -> bool:
    """Whether the code being compiled has a memory budget, under which even draws are repeated."""
    budget = _private("_functorch.config.activation_memory_budget", 1)
    annotations = _private("fx.traceback.current_meta", {}).get("custom", {})
    return min(budget, annotations.get("_region_activation_memory_budget", 1)) < 1


@constant_when_compiled
def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # Dynamo would take this call for False


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    disabled = _private("_disable_dynamo", torch.compiler.disable)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        may_trace = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if may_trace else function)(*args, **kwargs)

    return call


def untraced_on_old_torch(function: Callable[P, T]) -> Callable[P, T]:
    """Before torch 2.11, compiled code calls `function` eagerly.

    Inductor 2.4 gave wrong results for an edge_index that the compiled code had edited.
    """

    def graphfuse_needs_torch_2_11_to_be_traced(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)  # Dynamo's error under `fullgraph` quotes the name

    is_new = torch.__version__ >= "2.11"
    return function if is_new else untraced(graphfuse_needs_torch_2_11_to_be_traced)


@untraced_on_old_torch
def surely(condition: bool) -> bool:
    """Whether a condition on sizes holds, without tying a compiled program to it."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)
