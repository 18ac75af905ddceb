"""A generative adversarial network that learns a mixture of four Gaussians."""

import torch
from torch import nn

BATCH_SIZE, LATENT_SIZE = 64, 8

torch.manual_seed(0)
modes = torch.tensor([[2.0, 0.0], [0.0, 2.0], [-2.0, 0.0], [0.0, -2.0]])
generator = nn.Sequential(
    nn.Linear(LATENT_SIZE, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2)
)
discriminator = nn.Sequential(
    nn.Linear(2, 48),
    nn.LeakyReLU(0.2),
    nn.Linear(48, 48),
    nn.LeakyReLU(0.2),
    nn.Linear(48, 1),
    nn.Sigmoid(),
)
criterion = nn.BCELoss()
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), 2e-4, betas=(0.5, 0.999))

for step in range(1, 3001):
    real = modes[torch.randint(4, (BATCH_SIZE,))] + 0.2 * torch.randn(BATCH_SIZE, 2)
    ones, zeros = torch.ones(BATCH_SIZE, 1), torch.zeros(BATCH_SIZE, 1)

    discriminator.zero_grad()
    fake = generator(torch.randn(BATCH_SIZE, LATENT_SIZE))
    real_loss = criterion(discriminator(real), ones)
    fake_loss = criterion(discriminator(fake.detach()), zeros)
    discriminator_loss = real_loss + fake_loss
    discriminator_loss.backward()
    discriminator_optimizer.step()

    generator.zero_grad()
    generator_loss = criterion(discriminator(fake), ones)
    generator_loss.backward()
    generator_optimizer.step()

    if step % 150 == 0:
        print(f"step {step}: D {discriminator_loss.item():.4f}, G {generator_loss.item():.4f}")
