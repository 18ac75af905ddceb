"""An actor-critic agent learns to reach the last state of a one-dimensional grid."""

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.distributions import Categorical

STATE_COUNT = 8


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(STATE_COUNT, 32)
        self.actor = nn.Linear(32, 2)
        self.critic = nn.Linear(32, 1)

    def forward(self, state):
        hidden = F.relu(self.body(F.one_hot(torch.tensor(state), STATE_COUNT).float()))
        return Categorical(F.softmax(self.actor(hidden), dim=-1)), self.critic(hidden)


torch.manual_seed(0)
agent = Agent()
optimizer = optim.Adam(agent.parameters(), lr=0.01)

for episode in range(61):
    state, log_probs, values = 0, [], []
    while state < STATE_COUNT - 1 and len(values) < 50:
        policy, value = agent(state)
        action = policy.sample()
        log_probs.append(policy.log_prob(action))
        values.append(value)
        state = max(0, state + (1 if action.item() else -1))

    values = torch.cat(values)
    returns = (state == STATE_COUNT - 1) * 0.9 ** torch.arange(len(values)).flip(0)
    actor_loss = -(torch.stack(log_probs) * (returns - values.detach())).sum()
    optimizer.zero_grad()
    (actor_loss + F.smooth_l1_loss(values, returns, reduction="sum")).backward()
    optimizer.step()
    if episode % 10 == 0:
        print(f"episode {episode:2d}: {len(values):2d} steps, value of the start {values[0]:.3f}")

print(agent(0)[0].probs.detach())
