"""Models that are not a chain of linear layers, in PyTorch's API.

`sections.models.load_models` executes this file with either library as `torch`. Calling a model on
a batch returns the loss.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def make_mlp(input_count, width, output_count, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(input_count, width),
        activation(),
        nn.Linear(width, width),
        activation(),
        nn.Linear(width, output_count),
    )


def make_regression_batch(row_count, feature_count):
    x = torch.randn(row_count, feature_count)
    return x, torch.sin(x[:, :1] + x[:, 1:2]) + 0.3 * torch.randn(row_count, 1)


def make_classification_batch(row_count, feature_count, class_count):
    x = torch.randn(row_count, feature_count)
    return x, (x[:, :class_count] + torch.randn(row_count, class_count)).argmax(dim=1)


class Physics(nn.Module):
    """A physics-informed network for a damped oscillator, with second derivatives."""

    def __init__(self):
        super().__init__()
        self.net = make_mlp(1, 32, 1, nn.Tanh)

    def make_batch(self):
        return torch.rand(100, 1), torch.zeros(1, 1)

    def forward(self, t, initial_time):
        t = t.clone().requires_grad_(True)
        u = self.net(t)
        u_t = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)[0]
        u_tt = torch.autograd.grad(u_t, t, torch.ones_like(u_t), create_graph=True)[0]
        residual = u_tt + 0.5 * u_t + 9 * u
        return 0.01 * torch.mean(residual**2) + torch.mean((self.net(initial_time) - 1) ** 2)


class Stack(nn.Module):
    """16 independent small networks, evaluated by batched matmul."""

    def __init__(self):
        super().__init__()
        self.w1 = nn.Parameter(torch.randn(16, 10, 24) / math.sqrt(10))
        self.b1 = nn.Parameter(torch.zeros(16, 1, 24))
        self.w2 = nn.Parameter(torch.randn(16, 24, 1) / math.sqrt(24))
        self.b2 = nn.Parameter(torch.zeros(16, 1, 1))

    def make_batch(self):
        return make_regression_batch(32, 10)

    def forward(self, x, y):
        hidden = torch.tanh(torch.bmm(x.unsqueeze(0).expand(16, -1, -1), self.w1) + self.b1)
        return (torch.bmm(hidden, self.w2) + self.b2 - y).pow(2).mean()


class EnsembleLinear(nn.Module):
    def __init__(self, input_count, output_count, member_count):
        super().__init__()
        self.linear = nn.Linear(input_count, output_count, bias=False)
        self.input_scale = nn.Parameter(torch.randn(member_count, input_count).sign())
        self.output_scale = nn.Parameter(torch.ones(member_count, output_count))
        self.bias = nn.Parameter(torch.zeros(member_count, output_count))

    def forward(self, x):
        return self.linear(x * self.input_scale) * self.output_scale + self.bias


class Ensemble(nn.Module):
    """8 members that share their weight matrices, on (batch, member, width)."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([EnsembleLinear(14, 48, 8), EnsembleLinear(48, 48, 8)])
        self.head = EnsembleLinear(48, 3, 8)

    def make_batch(self):
        return make_classification_batch(32, 14, 3)

    def forward(self, x, y):
        x = x[:, None].expand(-1, 8, -1)
        for layer in self.layers:
            x = F.relu(layer(x))
        return F.cross_entropy(self.head(x).flatten(0, 1), y.repeat_interleave(8))


class Periodic(nn.Module):
    """Learned periodic embeddings of each feature, then a network with Mish."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(0.1 * torch.randn(9, 6))
        self.projection = nn.Parameter(torch.randn(9, 12, 4) / math.sqrt(12))
        self.net = make_mlp(36, 56, 1, nn.Mish)

    def make_batch(self):
        return make_regression_batch(64, 9)

    def forward(self, x, y):
        angles = 2 * math.pi * self.frequencies * x[..., None]
        features = torch.cat([torch.cos(angles), torch.sin(angles)], dim=-1)
        embeddings = torch.einsum("bfi,fio->bfo", features, self.projection)
        return F.mse_loss(self.net(embeddings.flatten(1)), y)


class Embedding(nn.Module):
    """Embeddings of three categorical columns beside numeric ones, with BatchNorm."""

    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList([nn.Embedding(size, 6) for size in (12, 40, 300)])
        self.input_norm = nn.BatchNorm1d(7)
        self.net = nn.Sequential(nn.Linear(25, 60), nn.ReLU(), nn.BatchNorm1d(60), nn.Linear(60, 2))

    def make_batch(self):
        columns = [torch.randint(table.num_embeddings, (64,)) for table in self.embeddings]
        return torch.stack(columns, dim=1), *make_classification_batch(64, 7, 2)

    def forward(self, categories, x, y):
        columns = [table(categories[:, index]) for index, table in enumerate(self.embeddings)]
        return F.cross_entropy(self.net(torch.cat([*columns, self.input_norm(x)], dim=1)), y)


class VAE(nn.Module):
    """A variational autoencoder with 8 latent dimensions."""

    def __init__(self):
        super().__init__()
        self.encoder = make_mlp(64, 72, 16)
        self.decoder = make_mlp(8, 72, 64)

    def make_batch(self):
        return (torch.sigmoid(torch.randn(50, 1) * torch.linspace(-3, 3, 64)),)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.exp(0.5 * log_variance) * torch.randn_like(mean)
        reconstruction = F.binary_cross_entropy(torch.sigmoid(self.decoder(z)), x, reduction="sum")
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return (reconstruction + divergence) / x.size(0)


class RungeKutta(nn.Module):
    """A learned vector field, integrated by five unrolled fourth-order Runge-Kutta steps."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(2, 40), nn.Tanh(), nn.Linear(40, 2))

    def make_batch(self):
        start = torch.randn(20, 2)
        return start, start @ torch.tensor([[0.8, 0.5], [-0.5, 0.8]]) + 0.1 * torch.randn(20, 2)

    def forward(self, state, target, dt=0.2):
        for _ in range(5):
            k1 = self.field(state)
            k2 = self.field(state + dt / 2 * k1)
            k3 = self.field(state + dt / 2 * k2)
            k4 = self.field(state + dt * k3)
            state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return F.mse_loss(state, target)


class Residual(nn.Module):
    """Three residual blocks with LayerNorm, GELU and dropout."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(20, 40)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(40), nn.Linear(40, 80), nn.GELU(), nn.Dropout(0.1), nn.Linear(80, 40)
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 5))

    def make_batch(self):
        return make_classification_batch(48, 20, 5)

    def forward(self, x, y):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x), y)


class Attention(nn.Module):
    """One self-attention layer with 4 heads, on sequences of 10 tokens."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 4)

    def make_batch(self):
        x, y = make_classification_batch(16, 320, 4)
        return x.view(16, 10, 32), y

    def forward(self, x, y):
        batch_size, length, width = x.shape
        query, key, value = (
            layer(x).view(batch_size, length, 4, 8).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = F.softmax(query @ key.transpose(-2, -1) / math.sqrt(8), dim=-1)
        context = (weights @ value).transpose(1, 2).contiguous().view(batch_size, length, width)
        return F.cross_entropy(self.head(self.norm(x + context).mean(dim=1)), y)


MODELS = {
    "physics": Physics,
    "stack": Stack,
    "ensemble": Ensemble,
    "periodic": Periodic,
    "embedding": Embedding,
    "vae": VAE,
    "runge-kutta": RungeKutta,
    "residual": Residual,
    "attention": Attention,
}


BATCH_COUNT, LEARNING_RATE = 20, 3e-4


def make_model_and_batches(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    return model, [model.make_batch() for _ in range(BATCH_COUNT)]


def make_training_function(name, compile_step=None, **optimizer_options):
    """Return `train(epochs)` for model `name`, which returns the last epoch's mean loss.

    `compile_step` wraps the step, and `optimizer_options` go to Adam.
    """
    model, batches = make_model_and_batches(name)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, **optimizer_options)

    def run_step(*batch):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss

    step = compile_step(run_step) if compile_step else run_step

    def train(epochs):
        for _ in range(epochs):
            total_loss = 0.0
            for batch in batches:
                total_loss += step(*batch).item()
        return total_loss / len(batches)

    return train
