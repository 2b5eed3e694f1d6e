"""torch's private API, behind names of our own. What we change in it is in `paging.patches`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

Operator = torch._ops.OpOverload
T = TypeVar("T", bound=torch.Tensor)
F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_CONJUGATE, _NEGATIVE = _C.DispatchKey.Conjugate, _C.DispatchKey.Negative
_set_excluded = _C._dispatch_tls_set_dispatch_key_excluded

below_dispatch = _C._DisableTorchDispatch
below_torch_function = _C.DisableTorchFunctionSubclass
no_torch_function = _C._disabled_torch_function_impl
no_torch_dispatch = torch.Tensor.__torch_dispatch__
retype: Callable[[type[T], torch.Tensor], T] = torch.Tensor._make_subclass
print_options = torch._tensor_str.PRINT_OPTS
# The attributes as torch implements them, for subclasses that override them.
base_data = _C.TensorBase.data
base_grad = _C.TensorBase.grad
base_saved_tensors = _C._FunctionBase.saved_tensors

# What `Function.apply` goes on to, and torch's own `apply` for it, which takes the class first.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
apply_function = vars(_C._FunctionBase)["apply"]


def make_wrapper(
    cls: type[T],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    nbytes: int,
    device: torch.device,
) -> T:
    """A tensor whose storage has a size but no memory."""
    return _C.TensorBase._make_wrapper_subclass(  # type: ignore[no-any-return]
        cls, shape, strides, offset, dtype=dtype, device=device, storage_size=nbytes
    )


def become(tensor: torch.Tensor, other: torch.Tensor, cls: type[torch.Tensor]) -> None:
    """Gives a leaf the contents of `other`. It keeps its identity, attributes, hooks and grad."""
    hooks = tensor._backward_hooks
    accumulate_hooks = tensor._post_accumulate_grad_hooks
    gradient, requires_grad = tensor.grad, tensor.requires_grad
    if requires_grad and _C.TensorBase._use_count(tensor) > 1:
        torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_old_graph)
    if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        other.grad_dtype = tensor.grad_dtype
    tensor.grad = None
    other.requires_grad = requires_grad
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = cls, tensor.__class__
    if hooks is not None:
        tensor._backward_hooks = hooks
    if accumulate_hooks is not None:
        tensor._post_accumulate_grad_hooks = accumulate_hooks
    base_grad.__set__(tensor, gradient)


def _refuse_old_graph(gradients: object) -> None:
    raise RuntimeError(
        "This graph was built before its parameters were paged or materialized, so its gradients "
        "would be lost. Run the forward pass again."
    )


def accumulate_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., None]]:
    return tensor._post_accumulate_grad_hooks or {}


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    storage = tensor.untyped_storage()  # counts as one user itself
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def shares_storage(tensor: torch.Tensor) -> bool:
    return storage_users(tensor) > 1


CAN_TRADE_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11


def trade_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Every tensor on either storage sees the other's memory from now on."""
    _C.StorageBase._swap_data_ptr_(first, second)


def unowned_storage(memory: torch.Tensor) -> torch.UntypedStorage:
    """A second storage on a flat tensor's bytes, which does not keep them alive."""
    address, device = memory.data_ptr(), memory.device
    return _C._construct_storage_from_data_pointer(address, device, memory.nbytes)  # type: ignore[no-any-return]


def observe_cuda_out_of_memory(observer: Callable[..., None]) -> None:
    """It gets the GPU's index and three sizes, with the allocator unlocked, before the raise."""
    _C._cuda_attach_out_of_memory_observer(observer)


def honour_lazy_signs() -> None:
    """For the rest of this `__torch_dispatch__` call. torch turns off the handling of conjugated
    and negated views there, so a kernel that makes one of its own would get wrong numbers."""
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)


def name_of(operator: Operator) -> str:
    """Such as "aten::add_"."""
    return operator._schema.name


def written_arguments(operator: Operator) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def argument_names(operator: Operator) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def takes_only_single_tensors(operator: Operator) -> bool:
    """No lists of tensors, and no tensors by keyword."""
    tensors = [a for a in operator._schema.arguments if "Tensor" in str(a.type)]
    return not any(a.kwarg_only or "List" in str(a.type) for a in tensors)


def is_composite(operator: Operator, device_type: str) -> bool:
    """Whether on such a device it only calls other operators."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and has_kernel(name, _COMPOSITE)
        and not has_kernel(name, _C._dispatch_key_for_device(device_type))
    )


def decompose(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # `Operator.decompose` prefers Python rewrites, which may round differently.
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def wait_for_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Until the functional collective that writes it has ended."""
    ready: torch.Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return ready


def wait_for_collective(result: object) -> None:
    for part in result if isinstance(result, tuple) else (result,):
        if isinstance(part, torch.ScriptObject):
            torch.distributed.Work.unbox(part).wait()


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def backward_task() -> int:
    """The innermost running pass's number."""
    return int(_C._current_graph_task_id())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def next_node_number() -> int:
    """That of the next node that this thread will make."""
    return int(_C._autograd._get_sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """Has the running backward pass call it as it ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_function_transform() -> bool:
    return bool(_C._are_functorch_transforms_active())


def in_autocast() -> bool:
    """Unlike `torch.is_autocast_enabled`, also true below autocast's own dispatch key."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


_STATE_MAKERS = {torch.nn.Module._apply.__code__}


def makes_training_state(function: F) -> F:
    """Has `making_training_state` hold inside every function that has this one's code."""
    _STATE_MAKERS.add(function.__code__)
    return function


def apply_to_tensors(module: torch.nn.Module, change: Callable[[torch.Tensor], Any]) -> None:
    """What `Module.to` does to parameters, gradients and buffers."""
    module._apply(change)


def device_in(*args: Any, **kwargs: Any) -> torch.device | None:
    """The device that these arguments of `Tensor.to` ask for."""
    device: torch.device | None = _C._nn._parse_to(*args, **kwargs)[0]
    return device


def making_training_state() -> bool:
    """Whether this thread is inside an optimizer's `step` or `load_state_dict`, `Module.to`, or
    FSDP's sharding.

    It reads the stack, since torch calls no hook when one of these raises, and a flag would stay.
    """
    if torch.is_grad_enabled():
        return False
    frame = sys._getframe().f_back
    while frame and frame.f_code not in _STATE_MAKERS:
        frame = frame.f_back
    return frame is not None


def allow_foreach(*types: type[torch.Tensor]) -> None:
    """Has clipping and the like use `foreach` operators on them, as on plain tensors."""
    getattr(torch.utils._foreach_utils, "_foreach_supported_types", []).extend(types)


def never_compiled(function: F, recursive: bool = True) -> F:
    """As `torch.compiler.disable`, without its cost per call or its slow import."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    below = skip if recursive else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, below))
    return function


def graph_break_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.Unsupported, exc.UncapturedHigherOrderOpError


def version_of(tensor: torch.Tensor) -> int:
    """How many in-place edits autograd has seen of the tensor and its views."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one to be a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def sharing_version(values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`values`, with the version counter of `other` and no hold on its memory or history."""
    twin = other.detach()
    twin.data = values
    return twin


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for lazy zeros, transforms' wrappers, and tensors whose storage has been freed."""
    if _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        return False
    if not _C._has_storage(tensor) or is_lazy_zero(tensor):
        return False
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Whether it is immutable zeros at a null address, as the gradient of `sgn` is."""
    return tensor._is_zerotensor()


def is_used_by_tensors(storage: torch.UntypedStorage) -> bool:
    return bool(_C._storage_Use_Count(storage._cdata) > 1)


def in_custom_backward() -> bool:
    """Whether this thread is inside the `backward` of a `torch.autograd.Function`."""
    return isinstance(_C._current_autograd_node(), torch.autograd.function.BackwardCFunction)


def has_load_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something may rewrite a `state_dict` before the optimizer loads it."""
    return bool(vars(optimizer).get("_optimizer_load_state_dict_pre_hooks"))


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a sparse tensor, coalesced or not. A dense one is its own."""
    return tensor._values() if tensor.is_sparse else tensor


def saved_tensors_hooks() -> Any:
    """This thread's pack and unpack hooks, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def function_modes() -> list[Any]:
    """This thread's, outermost first. The default device is one."""
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


@contextlib.contextmanager
def under_function_modes(modes: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mode in modes:
            _C._push_on_torch_function_stack(mode)
            stack.callback(_C._pop_torch_function_stack)
        yield


def in_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def is_traced() -> bool:
    """Whether something is recording or transforming this thread's operations."""
    return in_dispatch_mode() or in_function_transform() or bool(_C._is_tracing())


def has_running_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.track_running_stats


AccumulateGrad = _C._functions.AccumulateGrad


def offset_in_file(tensor: Any) -> int:
    """Of the first byte of a tensor that `torch.load` has put on the meta device."""
    start: int = tensor.untyped_storage()._checkpoint_offset
    return start + int(tensor.storage_offset() * tensor.itemsize)
