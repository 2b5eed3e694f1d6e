"""A script of DeepSpeed's own kind, which checks each name that it uses against plain PyTorch."""

import argparse
import copy
import importlib.metadata
import os

import deepspeed
import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import groups, zero_to_fp32
from torch import nn

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, default=-1)
parser.add_argument("out")
parser.add_argument("text")
args = parser.parse_args()
given_rank, utils = args.local_rank, deepspeed.utils

torch.manual_seed(0)
plain = nn.Sequential(*(nn.Linear(129, 129) for _ in range(4))).bfloat16()
model = copy.deepcopy(plain)
assert not hasattr(model[0].weight, "ds_id")
assert utils.set_z3_leaf_modules(model, [nn.Linear]) == list(model)
config = {"bf16": {"enabled": True}, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
engine, optimizer, _, _ = deepspeed.initialize(
    args, model, DeepSpeedCPUAdam(model.parameters(), weight_decay=0.1), config=config
)
ranks, weight = torch.distributed.get_world_size(), model[0].weight
assert importlib.metadata.version("deepspeed") == deepspeed.__version__
assert comm.get_rank() == int(os.environ["LOCAL_RANK"]) == max(0, given_rank)
assert groups._get_data_parallel_world_size() == comm.get_world_size() == ranks
assert optimizer.optimizer.param_groups is optimizer.param_groups
assert (weight.ds_shape, weight.ds_numel) == ((129, 129), 129 * 129)
assert (weight.ds_status == ZeroParamStatus.AVAILABLE) == (ranks == 1)
with deepspeed.zero.GatheredParameters(weight):
    assert weight.ds_status == ZeroParamStatus.AVAILABLE
    assert weight.data.cpu().tolist() == weight.detach().tolist() == plain[0].weight.tolist()
for parameter in (*model.parameters(), *plain.parameters()):
    parameter.data = parameter.data.clamp(-0.05, 0.05)

inputs = torch.randn(4, 129).bfloat16().to(get_accelerator().current_device_name())
plain(inputs).sum().backward()
master = plain[0].weight.detach().float()
master.grad = plain[0].weight.grad.float()
(reference := torch.optim.AdamW([master], weight_decay=0.1)).step()

engine.backward(engine(inputs).sum())
assert torch.equal(utils.safe_get_full_grad(weight), master.grad)
before = engine._zero3_consolidated_16bit_state_dict()
engine.step()
engine.offload_states(), engine.reload_states()
assert before is None if comm.get_rank() else torch.equal(before["0.weight"], plain[0].weight)
torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), master, rtol=1e-6, atol=1e-8)
mean = utils.safe_get_full_optimizer_state(weight, "exp_avg")
torch.testing.assert_close(mean, reference.state[master]["exp_avg"])

values = torch.randn(129, 129)
utils.safe_set_full_fp32_param(weight, values)
utils.safe_set_full_optimizer_state(weight, values.abs(), "exp_avg_sq")
torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), values, rtol=2e-7, atol=0)
assert torch.equal(utils.safe_get_full_optimizer_state(weight, "exp_avg_sq"), values.abs())
engine.save_checkpoint(args.out, client_state={"args": args})
assert engine.load_checkpoint(args.out)[1]["args"].text == args.text
saved = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(args.out)
assert torch.equal(saved["0.weight"], utils.safe_get_full_fp32_param(weight))
assert saved.keys() == plain.state_dict().keys()

served = deepspeed.init_inference(copy.deepcopy(plain), dtype=torch.bfloat16, mp_size=1)
assert served.store is engine.store and not served.module.training
assert torch.equal(served(inputs), plain(inputs))
engine.destroy()
assert model(inputs).isfinite().all() and engine.store.stats().read_bytes
print(f"{ranks} ranks got {args.text!r}")
