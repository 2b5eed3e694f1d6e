"""A model that is awkward to shard, and its training on all of a batch or on one rank's share."""

import torch
import torch.distributed as dist
from configs import ADAMW, nvme_config
from oracle import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapstore
from swapstore.paging.shards import is_sharded

WIDTH, BATCH, MAX_NORM = 67, 6, 0.2  # no number of ranks divides the width
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH + 2), nn.Linear(3 * WIDTH + 2, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)  # fewer rows than ranks

    def forward(self, x):
        return self.down(self.up(x).tanh() * self.gate(x).sigmoid())


class Net(nn.Module):
    def __init__(self, seed=0, checkpointing=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(101, WIDTH), nn.Linear(WIDTH, 101, bias=False)
        self.embedding.weight = self.head.weight
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.turned = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / 8)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.checkpointing = checkpointing

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            y = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
            x = y.add_(x)  # in place, on a view
        logits = self.head(x @ self.turned * self.gain).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def ids_of(step, whole=False):
    ids = torch.randint(101, (BATCH, 5), generator=torch.Generator().manual_seed(step))
    return ids if whole or not dist.is_initialized() else share_of(ids)


def share_of(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def config_for(folder, **more):
    settings = {"gradient_accumulation_steps": 2, "gradient_clipping": MAX_NORM}
    return nvme_config(
        folder / "swap", **settings | {"swapstore": {"host_memory": "384KiB"}} | more
    )


def start(folder, model, **config):
    return swapstore.initialize(model=model, config=config_for(folder, **config))[0]


def train(engine, steps):
    for step in steps:
        engine.backward(engine(ids_of(step)))
        engine.step()
    return engine


def trained_plainly(steps, model=None, optimizer=None, whole=True):
    model = model or Net()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in steps:
        (model(ids_of(step, whole)) / 2).backward()
        if step % 2:
            clip = nn.utils.clip_grad_norm_ if whole else swapstore.clip_grad_norm_
            assert clip(model.parameters(), MAX_NORM) > MAX_NORM
            optimizer.step()
            optimizer.zero_grad()
    return model


def weights_of(model):
    items = model.state_dict().items()
    return {name: (t.full_tensor() if is_sharded(t) else t).clone() for name, t in items}


def assert_matches(model, reference, **tolerance):
    ours, theirs = (m if isinstance(m, dict) else weights_of(m) for m in (model, reference))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same(ours[name].to(theirs[name].dtype), theirs[name], name, **tolerance)
