import json
import logging
import os

import pytest
from configs import nvme_config
from store.raw import files_limited_to
from typer.testing import CliRunner

from swapstore.aio import pipeline
from swapstore.cli import app
from swapstore.paging.device.tier import Tier


@pytest.fixture(autouse=True)
def restore_the_log_level():
    yield
    logging.getLogger("swapstore").setLevel(logging.NOTSET)


def doctor(*arguments):
    """The exit status, and the findings by check."""
    result = CliRunner().invoke(
        app, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False
    )
    report, by_check = json.loads(result.stdout), {}
    for finding in report["findings"]:
        assert (finding["status"] == "ok") == (finding["fix"] is None)
        by_check.setdefault(finding["check"], []).append(
            f"{finding['status']}: {finding['finding']}"
        )
    assert report["ok"] == (result.exit_code == 0)
    return result.exit_code, {check: "\n".join(lines) for check, lines in by_check.items()}


def test_it_tries_everything_and_leaves_nothing(tmp_path):
    status, found = doctor(tmp_path / "new/[red]folder")
    checks = "swapping,libaio,direct I/O,file system,drive,free space,huge pages,memory,locking"
    assert (status, list(found)) == (0, [*checks.split(","), "SIMD", "CUDA"])
    assert found["swapping"].startswith("ok") and found["SIMD"].startswith("ok")
    assert "[red]folder" in "".join(
        CliRunner().invoke(app, ["doctor", str(tmp_path / "[red]folder")]).output.split()
    )
    assert not list(tmp_path.iterdir())


def test_what_only_slows_training_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "LIBAIO_NAMES", ["libmissing.so"])
    status, found = doctor(tmp_path)
    assert status == 0 and "warning" in found["libaio"] and "not installed" in found["libaio"]
    if os.access("/dev/shm", os.W_OK):
        status, found = doctor("/dev/shm")
        assert (status, found["file system"]) == (0, "warning: tmpfs, which is RAM and saves none")


def test_an_unusable_folder_and_a_full_drive_are_errors(tmp_path):
    (tmp_path / "file").touch()
    status, found = doctor(tmp_path / "file")
    assert status == 1 and "not a folder" in found["swapping"]
    with files_limited_to(1 << 20):
        status, found = doctor(tmp_path)
    assert status == 1 and "Cannot swap out" in found["swapping"]


def test_it_explains_a_config(tmp_path):
    def explained(*options, **more):
        (tmp_path / "job.json").write_text(json.dumps(nvme_config(tmp_path / "swap", **more)))
        return doctor("--config", tmp_path / "job.json", *options)

    status, found = explained("--ranks", 2, train_batch_size=8, gradient_cliping=1, dump_state=True)
    assert status == 0 and str(tmp_path / "swap") in found["swapping"]
    for words in (
        "1 MiB pool",
        "of 4 on each of 2",
        "AdamW",
        "did you mean",
        "not needed: dump_state",
    ):
        assert words in found["config"]
    status, found = explained(amp={"enabled": True})
    assert status == 1 and "amp.enabled" in found["config"]
    status, found = explained(swapstore={"server": str(tmp_path / "socket")})
    assert status == 1 and "Cannot connect" in found["service"]


def test_it_tries_a_device(card, tmp_path, monkeypatch):
    status, found = doctor(tmp_path, "--device", card)
    assert (status, found["pinning"]) == (0, "ok: works")
    assert found["training"].startswith("ok") and not list(tmp_path.iterdir())
    assert all(found[f"copies {way} the device"].endswith("GB/s") for way in ("to", "from"))

    monkeypatch.setattr(Tier, "write_back", lambda self, storage: self._drop(storage.slot))
    status, found = doctor(tmp_path, "--device", card)
    assert status == 1 and "not close" in found["training"]


@pytest.mark.parametrize(
    ("name", "cause"), [("cuda", "cannot be used"), ("gpu", "not a device"), ("cpu", "Name a GPU")]
)
def test_a_device_that_is_not_there(tmp_path, name, cause):
    status, found = doctor(tmp_path, "--device", name)
    assert status == 1 and cause in found["device"]
