import json

import pytest
from distributed import job, large, launch
from torch import nn
from twins import language_model

from swapstore.distributed.units import units_of
from swapstore.store.budget import choose_budget
from swapstore.store.machine import cores_per_rank

pytestmark = pytest.mark.timeout(1500)

ACROSS_NODES = (
    "awkward_shards_start_from_rank_0_and_match",
    "one_ranks_trouble_is_every_ranks_error",
    "checkpoints_on_each_node_are_refused_across_nodes",
    "a_run_moves_from_three_ranks_to_two",
)
ON_THREE_RANKS = (
    "awkward_shards_start_from_rank_0_and_match",
    "every_update_is_deferred",
    "collectives_that_run_on_do_not_read_evicted_memory",
    "zero_init_writes_one_copy_and_weights_can_be_gathered",
    "a_frozen_base_is_read_in_place_or_quantized",
    "the_trainer",
    "a_run_moves_from_three_ranks_to_two",
)


def test_three_ranks_then_two_nodes_then_one_process_match_plain_pytorch(tmp_path):
    assert "passed: a_run_moves" in launch.run("scenarios", tmp_path, *ON_THREE_RANKS, ranks=3)
    output = launch.run("scenarios", tmp_path, *ACROSS_NODES, ranks=2, nodes=2)
    assert all(f"passed: {name}" in output for name in ACROSS_NODES)
    engine = job.start(tmp_path, job.Net(seed=1))
    engine.load_checkpoint(tmp_path / "moving")
    job.train(engine, range(3, 6))
    job.assert_matches(engine.module, job.trained_plainly(range(6)), **job.CLOSE)


@pytest.mark.repeat
def test_every_scenario_on_three_ranks_and_across_nodes(tmp_path):
    assert "passed: a_run_moves" in launch.run("scenarios", tmp_path, ranks=3)
    assert "passed: a_run_moves" in launch.run("scenarios", tmp_path, ranks=2, nodes=2)


def test_each_rank_has_its_share_of_the_disk_and_stays_near_its_budget(tmp_path):
    alone = large.train(tmp_path)
    launch.run("large", tmp_path, ranks=2)
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["drive"] == str(tmp_path / str(rank))
        for key in ("disk", "traffic"):
            assert 0.4 < report[key] / alone[key] < 0.53, key
        # Its share of the state is 192 MiB. The heap may keep 64 MiB besides the gathered layers.
        assert report["growth_mib"] < large.BUDGET_MIB + 128


@pytest.mark.parametrize(
    ("fault", "nodes", "cause"), [("kill", 1, "SIGKILL"), ("truncate", 2, "file was truncated")]
)
def test_a_rank_in_trouble_ends_the_job_with_its_cause(tmp_path, fault, nodes, cause):
    agents = launch.start("large", tmp_path, fault, ranks=2, nodes=nodes)
    statuses, output = launch.finish(agents, seconds=120)
    assert all(statuses) and cause in output


def test_ranks_on_a_node_divide_its_memory_and_cores(monkeypatch):
    budget, cores = choose_budget(None, has_drives=True), cores_per_rank()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_budget(None, has_drives=True) == pytest.approx(budget / 2, rel=0.2)
    assert cores_per_rank() == max(1, cores // 2)


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Linear(1024, 1024), nn.Linear(4, 4)
        self.attention = nn.MultiheadAttention(1024, 4)

    def forward(self):
        raise NotImplementedError


def test_units_go_by_name_then_repetition_then_size():
    llama, net, irregular = language_model(), job.Net(), Irregular()
    assert units_of(llama) == [*llama.model.layers, llama]
    net.blocks[1].up.weight = net.blocks[0].up.weight
    assert units_of(net) == [*net.blocks[2:], net]
    assert units_of(irregular) == [irregular.large, irregular.attention, irregular]
