import pytest
from compact_runs import train
from distributed import compact, launch

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("counts", [[2], pytest.param([3, 2], marks=pytest.mark.repeat)])
def test_compact_state_moves_between_numbers_of_ranks(open_store, tmp_path, counts):
    store, folders = open_store("512KiB"), [tmp_path / str(n) for n in range(len(counts) + 1)]
    for rule in compact.CASES:
        compact.save(folders[0], rule, train(*compact.started(rule, store), range(2)))
    for source, target, ranks in zip(folders, folders[1:], counts, strict=False):
        launch.run("compact", source, target, ranks=ranks)
    for rule in compact.CASES:
        train(*compact.assert_loads(folders[-1], rule, store), [4])
