import os
import statistics
import tempfile

import pytest
import report

_rows = []


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR", "/var/tmp")) as path:
        yield path


@pytest.fixture
def versus(benchmark):
    """Takes two measurements in turns, and notes their medians for the table."""

    def compare(name, unit, ours, peer_name, peer, target=None, rounds=5):
        pairs = []
        benchmark.pedantic(
            lambda: pairs[-1].append(ours()), setup=lambda: pairs.append([peer()]), rounds=rounds
        )
        theirs, mine = map(statistics.median, zip(*pairs, strict=True))
        ratio = mine / theirs if unit.endswith("/s") else theirs / mine
        benchmark.extra_info.update(ours=mine, peer=theirs, unit=unit)
        _rows.append(
            {
                "Measure": name,
                "swapstore": f"{mine:.3g} {unit}",
                "Peer": f"{peer_name}: {theirs:.3g} {unit}",
                "Ratio (target)": report.ratio_cell(ratio, target),
            }
        )

    return compare


def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    whole = not config.option.keyword and all(map(os.path.isdir, config.args))
    if whole:
        method = f"Medians, measured in turns with the peer; {report.machine()}."
        report.write_section("parts", _rows, method)
    for row in _rows:
        terminalreporter.write_line("   ".join(row.values()))
