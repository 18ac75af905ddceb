"""A physics-informed network solves Burgers' equation, u_t + u u_x = 0.05 u_xx."""

import math

import torch
from torch import nn


class Solution(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(2, 20), nn.Linear(20, 20), nn.Linear(20, 20)])
        self.output = nn.Linear(20, 1)

    def forward(self, x, t):
        features = torch.cat([x, t], dim=1)
        for layer in self.hidden:
            features = torch.tanh(layer(features))
        return self.output(features)


def compute_derivative(output, variable):
    return torch.autograd.grad(output.sum(), variable, create_graph=True)[0]


torch.manual_seed(0)
model = Solution()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9995)
initial_x = torch.linspace(-1, 1, 50).reshape(-1, 1)
initial_u = -torch.sin(math.pi * initial_x)
boundary_x, boundary_t = torch.tensor([[-1.0], [1.0]]).repeat(20, 1), torch.rand(40, 1)

for step in range(1, 1501):
    x = (2 * torch.rand(200, 1) - 1).requires_grad_()
    t = torch.rand(200, 1, requires_grad=True)
    u = model(x, t)
    u_x = compute_derivative(u, x)
    residual = compute_derivative(u, t) + u * u_x - 0.05 * compute_derivative(u_x, x)
    residual_loss = torch.mean(residual**2)
    initial_loss = torch.mean((model(initial_x, torch.zeros_like(initial_x)) - initial_u) ** 2)
    loss = residual_loss + initial_loss + torch.mean(model(boundary_x, boundary_t) ** 2)

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if step % 125 == 0:
        print(f"step {step}: loss {loss.item():.5f}, residual {residual_loss.item():.5f}")
