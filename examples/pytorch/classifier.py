"""Handwritten digits with a DataLoader, a scheduler and a checkpoint."""

import io

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten = nn.Flatten()
        self.stack = nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 10))

    def forward(self, images):
        return self.stack(self.flatten(images))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
digits = load_digits()
dataset = TensorDataset(torch.from_numpy(digits.images).float() / 16, torch.tensor(digits.target))
train_set, test_set = random_split(dataset, [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
test_loader = DataLoader(test_set, batch_size=128)

model = Network().to(device)
print(model)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

for epoch in range(5):
    model.train()
    total_loss = 0.0
    for images, labels in train_loader:
        loss = criterion(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * images.size(0)
    scheduler.step()

    model.eval()
    with torch.no_grad():
        correct_count = sum((model(x).argmax(1) == y).sum().item() for x, y in test_loader)
    mean_loss, accuracy = total_loss / len(train_set), correct_count / len(test_set)
    print(f"epoch {epoch}: loss {mean_loss:.4f}, accuracy {accuracy:.1%}")

torch.save(model.state_dict(), checkpoint := io.BytesIO())
checkpoint.seek(0)
restored = Network().eval()
print(restored.load_state_dict(torch.load(checkpoint, weights_only=True)))
images, labels = test_set[:]
print(confusion_matrix(labels, restored(images).max(1)[1]))
