"""REINFORCE balances an inverted pendulum, in episodes of varying length."""

import math
import random

import torch
from torch import nn
from torch.distributions import Categorical

random.seed(0)
torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(dim=-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

# The budget is in environment steps, so the amount of work does not depend on the learning curve.
episode = total_step_count = 0
while total_step_count < 12_000:
    angle, velocity = random.uniform(-0.1, 0.1), 0.0
    log_probabilities, rewards = [], []
    while abs(angle) < 0.5 and len(rewards) < 200:
        distribution = Categorical(policy(torch.tensor([angle, velocity])))
        action = distribution.sample()
        log_probabilities.append(distribution.log_prob(action))
        velocity += 0.04 * (9.8 * math.sin(angle) + (3.0 if action.item() else -3.0))
        angle += 0.04 * velocity
        rewards.append(1.0)

    returns, discounted_return = [], 0.0
    for reward in reversed(rewards):
        discounted_return = reward + 0.99 * discounted_return
        returns.insert(0, discounted_return)
    returns = torch.tensor(returns)
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    loss = -(torch.stack(log_probabilities) * returns).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    episode += 1
    total_step_count += len(rewards)
    if episode % 40 == 0:
        print(f"episode {episode}: {total_step_count} steps so far, loss {loss.item():.4f}")
