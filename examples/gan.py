"""A convolutional GAN on two engines from one config, each with a torch Adam of its own."""

import sys
import tempfile

import torch
from torch import nn

import swapstore as deepspeed

NOISE, BATCH = 16, 8


def make_config(folder: str) -> dict:
    return {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 0,
        "optimizer": {"type": "Adam", "params": {"lr": 0.1}},  # those passed in win over this
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "nvme", "nvme_path": folder},
        },
        "swapstore": {"host_memory": "512KiB"},  # for both engines together
    }


def make_networks() -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(NOISE, 64, 4, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(32, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(64, 1, 4), nn.Flatten(0)),
    )
    return generator, discriminator


def make_adam(network: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), lr=2e-4, betas=(0.5, 0.999))


def iterate(generator, discriminator, generator_engine, discriminator_engine) -> list[float]:
    """One iteration, in which the discriminator runs three times."""

    def loss_of(images: torch.Tensor, label: float) -> torch.Tensor:
        scores = discriminator(images)
        return nn.functional.binary_cross_entropy_with_logits(
            scores, torch.full_like(scores, label)
        )

    device = next(generator.parameters()).device
    stripes = torch.sin(torch.arange(16) + 6 * torch.rand(BATCH, 1, 1, 1)).expand(-1, 1, 16, 16)
    fakes = generator(torch.randn(BATCH, NOISE, 1, 1).to(device))

    discriminator.zero_grad()
    losses = [loss_of(stripes.to(device), 1), loss_of(fakes.detach(), 0)]
    for loss in losses:
        discriminator_engine.backward(loss)
    discriminator_engine.step()

    generator.zero_grad()
    losses.append(loss_of(fakes, 1))
    generator_engine.backward(losses[-1])
    generator_engine.step()
    return [loss.item() for loss in losses]


def main(folder: str) -> None:
    networks, config = make_networks(), make_config(folder)
    engines = [
        deepspeed.initialize(model=network, optimizer=make_adam(network), config=config)[0]
        for network in networks
    ]
    for iteration in range(10):
        real, fake, fooled = iterate(*networks, *engines)
        print(f"{iteration}: discriminator {real + fake:.3f}, generator {fooled:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
