"""Deep Q-learning with a replay buffer and a target network: steer a point mass to the origin."""

import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(2, 64)
        self.fc2 = nn.Linear(64, 64)
        self.fc3 = nn.Linear(64, 3)

    def forward(self, x):
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


def step_environment(state, action):
    velocity = 0.9 * state[1] + 0.05 * (action - 1)
    position = state[0] + velocity
    return (position, velocity), -abs(position), abs(position) > 2


random.seed(0)
torch.manual_seed(0)
policy_network, target_network = QNetwork(), QNetwork()
target_network.load_state_dict(policy_network.state_dict())
optimizer = torch.optim.Adam(policy_network.parameters(), lr=5e-4)
replay_buffer = deque(maxlen=2000)
state = (1.0, 0.0)

for step in range(1, 4001):
    if random.random() < max(0.05, 1 - step / 1500):
        action = random.randrange(3)
    else:
        with torch.no_grad():
            action = policy_network(torch.tensor(state).unsqueeze(0)).argmax(dim=1).item()
    next_state, reward, done = step_environment(state, action)
    replay_buffer.append((state, action, reward, next_state, done))
    state = (random.uniform(-1, 1), 0.0) if done or step % 50 == 0 else next_state
    if len(replay_buffer) < 64:
        continue

    states, actions, rewards, next_states, dones = zip(*random.sample(replay_buffer, 32))
    values = policy_network(torch.tensor(states)).gather(1, torch.tensor(actions).unsqueeze(1))
    with torch.no_grad():
        next_values = target_network(torch.tensor(next_states)).max(1)[0]
        targets = torch.tensor(rewards) + 0.95 * next_values * (1 - torch.tensor(dones).float())
    loss = F.smooth_l1_loss(values.squeeze(1), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if step % 250 == 0:
        target_network.load_state_dict(policy_network.state_dict())
        print(f"step {step}: loss {loss.item():.5f}, mean value {values.mean().item():.4f}")
