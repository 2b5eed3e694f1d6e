"""Takes a name away from each patch, as another version would, and then uses every feature."""

import copy
import io
import os
import sys
from importlib.machinery import SourceFileLoader

import pytest
import torch
from torch import nn

import swapstore
from swapstore.paging import is_paged

os.chdir(sys.argv[1])
store = swapstore.Store("swap", "1MiB")


def refused(feature, name, package=torch):
    version = package.__version__.replace("+", r"\+")
    pattern = f"{feature}.* with {package.__name__} {version}, which has no .*{name}"
    return pytest.raises(swapstore.ConfigError, match=pattern)


def paged_layer():
    return swapstore.offload(nn.Linear(4, 4), store)


def hide_operator(namespace, name, find=torch._ops._OpNamespace.__getattr__):
    if name == "_has_compatible_shallow_copy_type":
        raise AttributeError(name)
    return find(namespace, name)


def execute_and_remove(loader, module, execute=SourceFileLoader.exec_module):
    execute(loader, module)
    if module.__name__ == "safetensors.torch":
        del module._remove_duplicate_names
    if module.__name__.endswith("_fully_shard._fsdp_param"):
        del module.FSDPParam.to_sharded


SourceFileLoader.exec_module = execute_and_remove  # for the modules that are imported later
# These are gone before the first model is paged.
torch._ops._OpNamespace.__getattr__ = hide_operator
vars(torch.ops.aten).pop("_has_compatible_shallow_copy_type", None)
del torch.library.get_kernel, torch.jit.ScriptFunction.save_to_buffer
del nn.RNNBase.flatten_parameters, torch.optim.Optimizer._process_value_according_to_param_policy

plain = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400))
model = swapstore.offload(copy.deepcopy(plain), store)
assert not {"torch.distributed.fsdp", "safetensors.torch", "transformers"} & sys.modules.keys()

# Training needs none of them.
for net, adam in ((plain, torch.optim.Adam), (model, swapstore.Adam)):
    optimizer = adam(net.parameters(), eps=1e-3)
    net(torch.ones(400)).sum().backward()
    optimizer.step()
torch.testing.assert_close([p.clone() for p in model.parameters()], list(plain.parameters()))
assert store.stats().written_bytes > 0

weight = paged_layer().weight.detach()
with refused("own optimizers", "_process_value_according_to_param_policy"):
    torch.optim.SGD(model.parameters()).step()
with refused("`.data`", "_has_compatible_shallow_copy_type"):
    torch.ones(4, 4).data = weight
with refused("matrix_rank", "library.get_kernel"):
    torch.linalg.matrix_rank(weight, out=torch.tensor(0))
with refused("matmul", "library.get_kernel"):
    torch.matmul(torch.eye(4), torch.eye(4), out=weight)
assert torch.equal(torch.matmul(weight, torch.eye(4)), weight)
with refused("TorchScript", "ScriptFunction.save_to_buffer"):
    torch.jit.save(torch.jit.script(paged_layer()), io.BytesIO())
torch.jit.save(torch.jit.script(nn.Linear(4, 4)), io.BytesIO())
# The wrappers that are declared beside the one on recurrent layers are still there.
assert torch.equal(weight.map_(torch.ones(4, 4), lambda _, one: one), torch.ones(4, 4))


def use_other_packages():
    # torchao, which transformers imports, lists operators
    torch._ops._OpNamespace.__getattr__ = hide_operator.__defaults__[0]
    import safetensors.torch
    import transformers
    from torch.distributed import fsdp

    with refused("safetensors", "_remove_duplicate_names", safetensors):
        safetensors.torch.save_file(model.state_dict(), "paged.safetensors")
    assert not os.path.exists("paged.safetensors")

    swapstore.init_distributed()
    with refused("FSDP2", "FSDPParam.to_sharded"):
        fsdp.fully_shard(paged_layer())
    sharded = fsdp.fully_shard(nn.Linear(4, 4))
    with refused("FSDP2", "FSDPParam.to_sharded"):
        swapstore.offload(sharded, store)
    torch.distributed.destroy_process_group()

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    transformers.GPT2Model(config).save_pretrained("model")
    loaded = transformers.GPT2Model.from_pretrained("model")
    del transformers.core_model_loading.WeightTransform.materialize_tensors
    with refused("from_pretrained", "WeightTransform.materialize_tensors", transformers):
        swapstore.hf.from_pretrained("model", store)
    assert all(map(is_paged, swapstore.offload(loaded, store).parameters()))


use_other_packages()
store.close()
print("all refused")
