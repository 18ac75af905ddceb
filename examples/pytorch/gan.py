"""A generative adversarial network that learns to sample points on a ring."""

import math

import torch
import torch.nn as nn
from torch.autograd import Variable


def build_network(in_features, out_features):
    return nn.Sequential(
        nn.Linear(in_features, 32),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(32, 32),
        nn.ELU(),
        nn.Linear(32, out_features),
    )


def sample_ring(sample_count):
    angle = 2 * math.pi * torch.rand(sample_count)
    return 2 * torch.stack([angle.cos(), angle.sin()], dim=1) + 0.05 * torch.randn(sample_count, 2)


torch.manual_seed(0)
generator, discriminator = build_network(4, 2), build_network(2, 1)
optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.RMSprop(discriminator.parameters(), lr=2e-3)
criterion = nn.BCEWithLogitsLoss()
real_labels = Variable(torch.Tensor(64, 1).fill_(1.0), requires_grad=False)
fake_labels = torch.zeros_like(real_labels)

for step in range(201):
    points = generator(torch.randn(64, 4))

    optimizer_d.zero_grad()
    loss_d = criterion(discriminator(sample_ring(64)), real_labels)
    loss_d += criterion(discriminator(points.detach()), fake_labels)
    loss_d.backward()
    optimizer_d.step()

    optimizer_g.zero_grad()
    loss_g = criterion(discriminator(points), real_labels)
    loss_g.backward()
    optimizer_g.step()

    if step % 40 == 0:
        radius = points.data.norm(dim=1).mean()
        print(f"step {step:3d}: D {loss_d:.3f}, G {loss_g:.3f}, mean radius {radius:.3f}")
