"""A variational autoencoder for handwritten digits."""

import torch
import torch.utils.data
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.nn import functional as F


class VAE(nn.Module):
    def __init__(self, latent_size=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, 2 * latent_size))
        self.decoder = nn.Sequential(
            nn.Linear(latent_size, 32), nn.SiLU(), nn.Linear(32, 64), nn.Sigmoid()
        )

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.exp(0.5 * log_var) * torch.randn_like(mean)
        return self.decoder(z), mean, log_var


torch.manual_seed(0)
images = torch.FloatTensor(load_digits().data) / 16
loader = torch.utils.data.DataLoader(images, batch_size=64, shuffle=True)
model = VAE()
optimizer = optim.Adam(model.parameters(), lr=0.01)

for epoch in range(6):
    total_loss = 0
    for x in loader:
        optimizer.zero_grad()
        reconstruction, mean, log_var = model(x)
        divergence = -0.5 * torch.sum(1 + log_var - mean.pow(2) - log_var.exp())
        loss = F.binary_cross_entropy(reconstruction, x, reduction="sum") + divergence
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        total_loss += loss.item()
    print(f"epoch {epoch}: loss {total_loss / len(loader.dataset):.3f}")

with torch.no_grad():
    for row in model.decoder(torch.randn(4)).view(8, 8):
        print("".join(" .+#"[int(pixel * 3.99)] * 2 for pixel in row))
