"""A classifier trained from a DataLoader, which logs its loss and accuracy."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
centers = torch.randn(6, 30)
labels = torch.randint(6, (5000,))
features = centers[labels] + 2.5 * torch.randn(5000, 30)
train_loader = DataLoader(TensorDataset(features[:4200], labels[:4200]), 32, shuffle=True)
test_loader = DataLoader(TensorDataset(features[4200:], labels[4200:]), batch_size=100)

model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for epoch in range(50):
    model.train()
    running_loss, train_correct = 0.0, 0
    for inputs, targets in train_loader:
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        running_loss += loss.item()
        train_correct += (outputs.argmax(dim=1) == targets).sum().item()

    model.eval()
    test_correct = 0
    with torch.no_grad():
        for inputs, targets in test_loader:
            _, predicted = torch.max(model(inputs), 1)
            test_correct += predicted.eq(targets).sum().item()
    print(
        f"epoch {epoch}: loss {running_loss / len(train_loader):.4f}, "
        f"train accuracy {train_correct / 4200:.3f}, test accuracy {test_correct / 800:.3f}"
    )
