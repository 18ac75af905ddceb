"""A character-level language model with embeddings and batch normalization that samples names."""

import torch
import torch.nn as nn
import torch.nn.functional as F

NAMES = """hydrogen helium lithium beryllium boron carbon nitrogen oxygen fluorine neon sodium
magnesium aluminium silicon phosphorus sulfur chlorine argon potassium calcium scandium titanium
vanadium chromium manganese iron cobalt nickel copper zinc gallium germanium arsenic selenium
bromine krypton rubidium strontium yttrium zirconium niobium molybdenum technetium ruthenium"""
CONTEXT_LENGTH = 3

letters = [".", *sorted(set("".join(NAMES.split())))]
contexts, targets = [], []
for name in NAMES.split():
    token_ids = [0] * CONTEXT_LENGTH + [letters.index(letter) for letter in name + "."]
    for position in range(CONTEXT_LENGTH, len(token_ids)):
        contexts.append(token_ids[position - CONTEXT_LENGTH : position])
        targets.append(token_ids[position])
X, Y = torch.tensor(contexts), torch.tensor(targets)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(len(letters), 8),
    nn.Flatten(),
    nn.Linear(CONTEXT_LENGTH * 8, 64, bias=False),
    nn.BatchNorm1d(64),
    nn.Tanh(),
    nn.Linear(64, len(letters)),
)
with torch.no_grad():
    model[-1].weight *= 0.1
print(model, sum(p.nelement() for p in model.parameters()), "parameters")

generator = torch.Generator().manual_seed(1)
for step in range(601):
    batch_indices = torch.randint(0, X.shape[0], (32,), generator=generator)
    loss = F.cross_entropy(model(X[batch_indices]), Y[batch_indices])
    for p in model.parameters():
        p.grad = None
    loss.backward()
    for p in model.parameters():
        p.data += -0.2 * p.grad
    if step % 200 == 0:
        print(f"{step:4d}: {loss.item():.4f}")

model.eval()
for _ in range(8):
    token_ids = [0] * CONTEXT_LENGTH
    while len(token_ids) == CONTEXT_LENGTH or token_ids[-1] != 0:
        probabilities = F.softmax(model(torch.tensor([token_ids[-CONTEXT_LENGTH:]])), dim=1)
        token_ids.append(
            torch.multinomial(probabilities, num_samples=1, generator=generator).item()
        )
    print("".join(letters[token_id] for token_id in token_ids[CONTEXT_LENGTH:-1]))
