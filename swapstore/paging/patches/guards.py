"""Guards for the parts of torch that read a tensor's memory without asking the tensor.

Given a paged one, `torch.jit.save` would write zeros, `to_dlpack` would export a null pointer,
`map2_` would follow one, and `DistributedDataParallel` would keep every gradient in RAM.
A model whose memory DeepSpeed has taken away is refused here too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from swapstore.errors import ConfigError, SwapError
from swapstore.paging.tensor import is_paged, ordinary_copy

NO_DDP = (
    "DistributedDataParallel does not work on a paged model: it would keep all gradients in RAM. "
    "Use torch.distributed.fsdp.fully_shard, or swapstore.initialize under torchrun."
)


@functools.cache
def guard_torch() -> None:
    jit: Any = torch.jit
    for owner in (jit.ScriptModule, jit.RecursiveScriptModule, jit.ScriptFunction):
        for name in {"save", "save_to_buffer"} & vars(owner).keys():  # none if PYTORCH_JIT=0
            setattr(owner, name, _refusing_paged(getattr(owner, name)))
    # On a GPU it would repack the weights by their pointers. cuDNN also takes them apart.
    flatten = torch.nn.RNNBase.flatten_parameters

    @functools.wraps(flatten)
    def flatten_unless_paged(self: torch.nn.RNNBase) -> None:
        if not any(map(is_paged, self.parameters())):
            flatten(self)

    torch.nn.RNNBase.flatten_parameters = flatten_unless_paged  # type: ignore[method-assign]
    to_dlpack = vars(torch.utils.dlpack)["to_dlpack"]

    @functools.wraps(to_dlpack)
    def export(data: Any, *args: Any, **kwargs: Any) -> Any:
        return to_dlpack(data._in_residence("DLPack") if is_paged(data) else data, *args, **kwargs)

    for module in (torch, torch.utils.dlpack):
        vars(module)["to_dlpack"] = export
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    start_ddp = ddp.__init__

    @functools.wraps(start_ddp)
    def start_unless_paged(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if any(map(is_paged, module.parameters())):
            raise ConfigError(NO_DDP)
        start_ddp(self, module, *args, **kwargs)

    ddp.__init__ = start_unless_paged
    for name in ("map_", "map2_"):
        setattr(Tensor, name, _mapping_copies(getattr(Tensor, name)))


def _mapping_copies(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def plain(value: Any) -> Any:
        if is_paged(value):
            return ordinary_copy(value, value.device).requires_grad_(value.requires_grad)
        return value

    @functools.wraps(method)
    def apply(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = method(plain(self), *map(plain, args), **{k: plain(v) for k, v in kwargs.items()})
        if is_paged(self):
            self.data.copy_(result)
        return self

    return apply


def _refusing_paged(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def checked(script: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in filter(is_paged, _tensors_of(script)):
            raise SwapError(
                f"{tensor._storage.name} is paged, and TorchScript cannot save it. "
                "Call swapstore.materialize on the model before scripting or tracing it."
            )
        return save(script, *args, **kwargs)

    return checked


def _tensors_of(script: Any) -> Iterator[Tensor]:
    if isinstance(script, torch.nn.Module):
        yield from script.parameters()
        yield from script.buffers()
        script = getattr(script, "forward", None)
    # Freezing a module, or tracing a function, turns weights into constants of the graph.
    if (graph := getattr(script, "inlined_graph", None)) is not None:
        for node in graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                yield node.t("value")


def refuse_partitioned(model: torch.nn.Module) -> None:
    """DeepSpeed's ZeRO-3 leaves each parameter empty, and keeps its values elsewhere."""
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_shape") and parameter.shape != parameter.ds_shape:
            raise ConfigError(
                f"{name} is empty, because DeepSpeed partitioned it as the model was made. Remove "
                "any HfDeepSpeedConfig, and use swapstore's zero.Init and hf.TrainingArguments in "
                "place of DeepSpeed's and transformers'."
            )
