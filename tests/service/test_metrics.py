import json
import os
import re
import socket
import subprocess
import sys
import tomllib
import urllib.parse
import urllib.request
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import yaml
from configs import nvme_config
from daemons import Daemon, eventually, metrics_text, scrape
from oracle import final_stats, loss_of, mlp
from programs import run, tool
from store.raw import MIB, noise
from typer.testing import CliRunner

import swapstore
from swapstore.cli import app
from swapstore.cli.top import summarize

DEPLOY = Path(__file__).parents[2] / "deploy"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_several_stores_and_any_folder_name(tmp_path, open_store):
    odd = tmp_path / 'a "b"\\\n{c}'
    stores = [open_store(nvme_path=[odd, odd]), open_store("2MiB")]
    with swapstore.start_metrics_server(0) as server:
        before = scrape(server.port)
        for store in stores:
            store.put("x", noise(4 * MIB))
            store.get("x")
        stats, after = list(map(final_stats, stores)), scrape(server.port)
        for name in ("read_bytes", "written_bytes"):
            grown = after[f"{name}_total"] - before[f"{name}_total"]
            assert grown == sum(getattr(each, name) for each in stats) > 0
        count = "request_duration_seconds_count"
        assert after[count] - before[count] == sum(each.requests for each in stats)
        text = metrics_text(server.port)
        assert r'a \"b\"\\\n{c}"' in text
        assert not run(tool("promtool"), "check", "metrics", input=text)

        labels = set(re.findall(r'store="(\d+)"', text))
        stores[0].close()
        open_store()
        assert set(re.findall(r'store="(\d+)"', metrics_text(server.port))) <= labels
        with pytest.raises(swapstore.ConfigError, match=f"port {server.port}.*in use"):
            swapstore.start_metrics_server(server.port)
        assert server._server.server_address[0] == "127.0.0.1"


def test_the_daemons_counters_agree_with_the_kernels(tmp_path):
    def kernel():
        text = Path(f"/proc/{daemon.process.pid}/io").read_text()
        return [int(re.search(rf"^{n}_bytes: (\d+)", text, re.M)[1]) for n in ("read", "write")]

    with Daemon(tmp_path) as daemon, swapstore.connect(daemon.socket) as store:
        scrape(daemon.port)
        before = kernel()
        for key in range(40):
            store.put(key, noise(MIB))
        for key in range(40):
            store.get(key)
        store.flush()
        metrics = eventually(lambda: (m := scrape(daemon.port))["requests_in_flight"] == 0 and m)
        for name, start, end in zip(("read", "written"), before, kernel(), strict=True):
            assert metrics[f"{name}_bytes_total"] == pytest.approx(end - start, rel=0.02)
        assert (metrics["clients"], metrics["pool_limit_bytes"]) == (1, 12 * MIB)

        shown = CliRunner().invoke(app, ["top", str(daemon.port), "--json", "--interval", "0.1"])
        assert json.loads(shown.output)["offloading"]
        shown = CliRunner().invoke(app, ["top", f"127.0.0.1:{daemon.port}", "--interval", "0.1"])
        assert re.search(r"Offloading.*yes", shown.output) and "40 MiB" in shown.output
    refused = CliRunner().invoke(app, ["top", str(daemon.port)]).exception
    assert isinstance(refused, swapstore.StorageError) and str(daemon.port) in str(refused)


@pytest.mark.parametrize(
    ("stalled", "busy", "updating", "bottleneck"),
    [(0, 0, 0, "none"), (0.5, 9, 2, "compute"), (6, 9, 2, "disk"), (6, 2, 15, "optimizer")],
)
def test_tops_verdict(stalled, busy, updating, bottleneck):
    seconds = {"stall": stalled, "disk_busy": busy, "update": updating}
    now = {f"{name}_seconds_total": value for name, value in seconds.items()}
    now = defaultdict(float, now, at=10, stored_bytes=1)
    assert summarize(defaultdict(float), now)["bottleneck"] == bottleneck


def test_prometheus_scrapes_a_training_run_and_answers_every_query(tmp_path):
    def query(expression):
        url = f"http://127.0.0.1:{web}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return [float(row["value"][1]) for row in json.load(response)["data"]["result"]]

    def trained_and_scraped():
        engine.backward(loss_of(engine, 0))
        engine.step()
        try:
            return sum(query("count_over_time(swapstore_build_info[1m])")) > 4
        except OSError:
            return False

    port, web = free_port(), free_port()
    settings = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "200ms"}
    settings["rule_files"] = [str(DEPLOY / "alerts.yml")]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(settings))
    command = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{web}", "--log.level=error"]
    command += [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    config = nvme_config(tmp_path, swapstore={"host_memory": "1MiB", "metrics_port": port})
    with (
        swapstore.initialize(model=mlp(), config=config)[0] as engine,
        subprocess.Popen(command) as server,
    ):
        try:
            eventually(trained_and_scraped, seconds=60)
            with pytest.warns(RuntimeWarning, match="Skipping"):
                engine.backward(loss_of(engine, 0) * torch.inf)
                engine.step()
            written = final_stats(engine.store).written_bytes
            eventually(
                lambda: query(f'swapstore_written_bytes_total{{drive="{tmp_path}"}}') == [written]
            )
            eventually(lambda: sum(query("swapstore_skipped_steps_total")) >= 1)

            panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
            for expression in (target["expr"] for panel in panels for target in panel["targets"]):
                filled = expression.replace("$__rate_interval", "1m").replace("$instance", ".*")
                assert query(filled), expression
            for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]:
                query(rule["expr"])
                assert query(rule["expr"].rpartition(">")[0]), rule["alert"]
        finally:
            server.terminate()


def test_promtool_accepts_the_config_and_each_alert_fires_when_it_should():
    run(tool("promtool"), "check", "config", DEPLOY / "prometheus.yml")
    run(tool("promtool"), "test", "rules", Path(__file__).with_name("alerts.yml"))


def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "swapstore.service").read_text()
    installed = unit.replace("/opt/swapstore/bin/swapstore", sys.executable)
    (tmp_path / "swapstore.service").write_text(installed)
    assert not run(tool("systemd-analyze"), "verify", "--man=no", tmp_path / "swapstore.service")


def test_the_deployments_use_flags_that_exist():
    known = CliRunner().invoke(app, ["serve", "--help"], terminal_width=200).output
    known = re.sub(r"\x1b\[[\d;]*m", "", known)
    pod = yaml.safe_load_all((DEPLOY / "kubernetes.yml").read_text())
    arguments = list(pod)[-1]["spec"]["template"]["spec"]["initContainers"][0]["args"]
    unit = (DEPLOY / "swapstore.service").read_text()
    flags = re.findall(r"--[a-z-]+", " ".join([*arguments, unit.partition(" serve ")[2]]))
    assert len(flags) > 7 and [flag for flag in flags if f"{flag} " not in known] == []


def test_the_pod_gives_training_what_it_needs_and_leaves_the_drives_owner_alone():
    *others, job = yaml.safe_load_all((DEPLOY / "kubernetes.yml").read_text())
    pod = job["spec"]["template"]["spec"]
    (train,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in train["volumeMounts"]}
    claims = [each["metadata"]["name"] for each in others if each["kind"].endswith("Claim")]
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert mounted["/checkpoints"]["persistentVolumeClaim"]["claimName"] in claims
    assert train["resources"]["requests"]["memory"] and "fsGroup" not in pod["securityContext"]


def test_the_image_has_all_the_packages_that_the_service_needs(tmp_path):
    installed = re.search(r"pip install (\w.*) \\", (DEPLOY / "Dockerfile").read_text())[1].split()
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    absent = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]} - {*installed}
    assert "torch" in absent
    for name in absent:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('the image has no {name}')")
    with Daemon(tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as daemon:
        with swapstore.connect(daemon.socket) as store:
            model, plain = swapstore.offload(mlp(), store), mlp()
            optimizer = swapstore.AdamW(model.parameters())
            loss_of(model, 0).backward()
            optimizer.step()
            store.flush()
            assert loss_of(model, 0) < loss_of(plain, 0)
        assert "swapstore_written_bytes_total" in metrics_text(daemon.port)
