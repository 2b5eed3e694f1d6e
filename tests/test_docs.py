"""The manual's snippets run, its commands parse, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import trl
import typer.main
from configs import nvme_config
from torch.distributed.fsdp import fully_shard
from twins import language_model, tokens

import swapstore
from swapstore.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def small_model():
    model = language_model(num_hidden_layers=1)
    vars(model)["blocks"] = model.model.layers
    return model


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets_of(p, "python")], ids=lambda p: p.name
)
def test_python_snippets_run(page, tmp_path, monkeypatch, request, open_store, own_signals):
    monkeypatch.chdir(tmp_path)
    small_model().save_pretrained("pretrained")
    Path("config.json").write_text(
        json.dumps(nvme_config("swap", gradient_clipping="auto", optimizer={"type": "AdamW"}))
    )
    model, batch = small_model(), {"input_ids": tokens(), "labels": tokens()}
    optimizer = swapstore.AdamW(model.parameters())
    names = {
        "swapstore": swapstore,
        "torch": torch,
        "trl": trl,
        "fully_shard": fully_shard,
        "MyModel": small_model,
        "model": model,
        "store": open_store(),
        "name": "pretrained",
        "batch": batch,
        "loader": [batch] * 2,
        "dataset": [{k: v[0] for k, v in batch.items()}],
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "step": 1,
    }
    stand_ins = {"/mnt/nvme": "swap", "8GiB": "1MiB", "HuggingFaceTB/SmolLM2-135M": "pretrained"}
    if not torch.cuda.is_available():
        stand_ins |= {', device_memory="4GiB"': "", '"cuda"': '"cpu"'}
    if page.name in ("ranks.md", "lightning.md"):
        swapstore.init_distributed()
        request.addfinalizer(torch.distributed.destroy_process_group)
    for code in snippets_of(page, "python"):
        for real, stand_in in stand_ins.items():
            code = code.replace(real, stand_in)
        exec(code, names)
    assert swapstore.paging.store_of(names["model"].parameters()) or page.name in (
        "activations.md",
        "checkpoints.md",
        "faults.md",
    )


def test_commands_parse():
    lines = [
        line
        for p in PAGES
        for s in snippets_of(p, "sh")
        for line in s.replace("\\\n", "").split("\n")
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("swapstore ")]
    for _, name, *arguments in commands:
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert {name for _, name, *_ in commands} >= {"bench", "doctor", "plan", "serve"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )


def test_every_public_name_is_on_the_api_page():
    page = (ROOT / "docs/api.md").read_text()
    names = [*swapstore.__all__, *(f"hf.{name}" for name in swapstore.hf.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_the_files_that_the_tour_names_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/how-it-works.md").read_text())
    assert len(named) > 20
    assert [
        n for n in named if not ((ROOT / n).exists() or (ROOT / "swapstore" / n).exists())
    ] == []
