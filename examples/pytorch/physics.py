"""A physics-informed network solves u'' = -pi^2 sin(pi x), with Adam and then L-BFGS."""

import math

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
for layer in net:
    if isinstance(layer, nn.Linear):
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)

x = (2 * torch.rand(50, 1) - 1).requires_grad_(True)
boundary_points = torch.tensor([[-1.0], [1.0]])


def differentiate(y):
    return torch.autograd.grad(y, x, grad_outputs=torch.ones_like(y), create_graph=True)[0]


def closure():
    net.zero_grad()
    residual = differentiate(differentiate(net(x))) + math.pi**2 * torch.sin(math.pi * x)
    loss = torch.mean(residual**2) + torch.mean(net(boundary_points) ** 2)
    loss.backward()
    return loss


adam = torch.optim.Adam(net.parameters(), lr=0.01)
for step in range(151):
    loss = adam.step(closure)
    if step % 50 == 0:
        print(f"Adam {step:3d}: {loss.item():.4e}")

lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=10, line_search_fn="strong_wolfe")
for step in range(4):
    print(f"L-BFGS {step}: {lbfgs.step(closure).item():.3e}")

with torch.no_grad():
    exact = torch.sin(math.pi * x)
    print(f"relative error {torch.linalg.norm(net(x) - exact) / torch.linalg.norm(exact):.2e}")
