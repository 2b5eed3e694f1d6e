"""Guards for the parts of torch that read a tensor's memory without asking the tensor.

A model whose memory DeepSpeed has taken away is refused here too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from swapstore.errors import ConfigError, SwapError
from swapstore.paging.access import cache_bytes
from swapstore.paging.shards import local_of
from swapstore.paging.tensor import is_paged, ordinary_copy
from swapstore.patching import Function, Patch

NO_DDP = (
    "DistributedDataParallel does not work on a paged model: it would keep all gradients in RAM. "
    "Use torch.distributed.fsdp.fully_shard, or swapstore.initialize under torchrun."
)


def holds_paged(*args: Any, **kwargs: Any) -> bool:
    """Whether an argument is a paged tensor, or a module, optimizer or container that has one."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.nn.Module):
            value = list(value.parameters())
        elif isinstance(value, torch.optim.Optimizer):
            value = [local_of(p) for group in value.param_groups for p in group["params"]]
        elif isinstance(value, Mapping):
            value = list(value.values())
        if is_paged(value) or (isinstance(value, list | tuple) and holds_paged(*value)):
            return True
    return False


def _skipping_paged(flatten: Function) -> Function:
    return lambda self: None if holds_paged(self) else flatten(self)


def _in_layers_if_large(forward: Function) -> Function:
    """cuDNN takes a module's weights all at once, and a packed copy. torch's cells do not."""

    def run(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        weights, cudnn = list(module.parameters()), torch.backends.cudnn
        room = cache_bytes(weights)
        if room is None or 2 * sum(w.nbytes for w in weights) <= room or not cudnn.enabled:
            return forward(module, *args, **kwargs)
        cudnn.enabled = False
        try:
            return forward(module, *args, **kwargs)
        finally:
            cudnn.enabled = True

    return run


def _exporting_resident(to_dlpack: Function) -> Function:
    def export(data: Any, *args: Any, **kwargs: Any) -> Any:
        return to_dlpack(data._in_residence("DLPack") if is_paged(data) else data, *args, **kwargs)

    return export


def _refusing_ddp(init: Function) -> Function:
    def checked(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if holds_paged(module):
            raise ConfigError(NO_DDP)
        init(self, module, *args, **kwargs)

    return checked


def _refusing_replicas(replicate: Function) -> Function:
    def checked(network: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if holds_paged(network):
            raise ConfigError(
                "DataParallel does not work on a paged model: it would copy all of it to each GPU. "
                "transformers' Trainer applies it when it sees several. Start a process for each "
                "GPU with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
            )
        return replicate(network, *args, **kwargs)

    return checked


def _mapping_copies(method: Function) -> Function:
    def plain(value: Any) -> Any:
        if is_paged(value):
            return ordinary_copy(value, value.device).requires_grad_(value.requires_grad)
        return value

    def apply(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = method(plain(self), *map(plain, args), **{k: plain(v) for k, v in kwargs.items()})
        if is_paged(self):
            self.data.copy_(result)
        return self

    return apply


def _refusing_script(save: Function) -> Function:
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


_SCRIPTS = ("ScriptModule", "RecursiveScriptModule", "ScriptFunction")
_SAVES = [f"jit.{cls}.{method}" for cls in _SCRIPTS for method in ("save", "save_to_buffer")]
PATCHES = (
    Patch(
        "saving TorchScript",
        "Wrappers that refuse paged tensors",
        "It would write zeros.",
        wraps=dict.fromkeys(_SAVES, _refusing_script),
        refuses=dict.fromkeys(
            ["jit.save", *_SAVES], lambda m, *a, **k: holds_paged(*_tensors_of(m))
        ),
    ),
    Patch(
        "`to_dlpack`, `map_`, `map2_`, recurrent layers, `DataParallel` and its distributed kin",
        "Wrappers that copy, skip or refuse paged tensors, and keep large ones from cuDNN",
        "The last would keep all gradients in RAM, and the others would follow a null pointer.",
        wraps={
            "to_dlpack|utils.dlpack.to_dlpack": _exporting_resident,
            "Tensor.map_|Tensor.map2_": _mapping_copies,
            "nn.RNNBase.flatten_parameters": _skipping_paged,
            "nn.RNN.forward|nn.GRU.forward|nn.LSTM.forward": _in_layers_if_large,
            "nn.parallel.replicate|nn.parallel.data_parallel.replicate": _refusing_replicas,
            "nn.parallel.DistributedDataParallel.__init__": _refusing_ddp,
        },
        optional=True,  # each name is the feature itself
    ),
)
