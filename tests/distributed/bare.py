"""Run under mpirun or srun, with no process group of its own: the ranks must find each other."""

import sys
from pathlib import Path

import torch.distributed as dist
from distributed import job

import swapstore
from swapstore.store.launchers import local_ranks


def main(folder, first):
    config = job.config_for(Path(folder))
    if first == "trainer":
        from swapstore import hf

        assert hf.TrainingArguments(folder, deepspeed={"aio": {}}).world_size == 2
    with swapstore.zero.Init(config=config):
        model = job.Net()
    engine = swapstore.initialize(model=model, config=config)[0]
    assert (engine.world_size, local_ranks(), engine.local_rank) == (2, 2, dist.get_rank())
    job.train(engine, range(2))
    job.assert_matches(model, job.trained_plainly(range(2)), **job.CLOSE)
    print("passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
