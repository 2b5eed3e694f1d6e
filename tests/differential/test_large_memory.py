"""A tied embedding of 600 MiB in a pool of 256 MiB, with tiles of their real size."""

import json

import pytest
from memory import growth_mib

SETUP = """
    import json
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(153_600, 1024), nn.LayerNorm(1024))
        nn.init.constant_(model[1].weight, 0.01)
        model.append(nn.Linear(1024, 153_600, bias=False, device="meta"))
        model[2].weight = model[0].weight
        return model

    def train(model, optimizer):
        ids, losses = torch.arange(0, 153_600, 19_200), []
        for shift in range(2):
            loss = nn.functional.cross_entropy(model(ids + shift), ids.roll(1))
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        with torch.no_grad():
            losses.append(nn.functional.cross_entropy(model(ids), ids.roll(1)).item())
        return losses

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports a lot
"""
PAGED = """
    with swapstore.Store(folder, "256MiB") as store:
        with swapstore.building(store):
            model = build()
        losses = train(model, swapstore.AdamW(model.parameters(), lr=0.01))
        assert min(store.stats().read_bytes, store.stats().written_bytes) > 600 << 20
    open(folder + "/paged.json", "w").write(json.dumps(losses))
"""
PLAIN = """
    model = build()
    losses = train(model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True))
    open(folder + "/plain.json", "w").write(json.dumps(losses))
"""


@pytest.mark.timeout(300)
@pytest.mark.not_on("twin", "service", "mock", "cuda", reason="it runs in a process of its own")
def test_it_trains_without_its_weight_or_gradient_ever_being_in_ram(tmp_path):
    assert growth_mib(tmp_path, SETUP, PAGED) < 256 + 150
    growth_mib(tmp_path, SETUP, PLAIN)
    paged, plain = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("paged", "plain"))
    assert paged == pytest.approx(plain, rel=1e-5)
    assert paged[-1] < paged[0] - 1
