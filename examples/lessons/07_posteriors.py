"""Softmax outputs estimate the posterior probability of each class. The squared error and the
misclassification count are different measures: one can fall while the other rises.
"""

import matplotlib.pyplot as plt
import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

rng = np.random.default_rng(0)
tg.manual_seed(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")

# Three normal classes, for which Bayes' rule gives the true posteriors.
means, deviations, priors = np.array([[-2, 0, 2], [1, 0.6, 1.2], [0.3, 0.2, 0.5]])
labels = rng.choice(3, 5000, p=priors)
x = rng.normal(means[labels], deviations[labels])[:, None]
model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 3))
tg.fit(model, nn.CrossEntropyLoss(), optim.Rprop(model.parameters()), x, labels, epochs=100)

grid = np.linspace(-4, 4, 200)[:, None]
joint = priors * np.exp(-0.5 * ((grid - means) / deviations) ** 2) / deviations
true_posteriors = joint / joint.sum(axis=1, keepdims=True)
outputs = model(tg.tensor(grid).float()).softmax(1).detach().numpy()
mean_absolute_error = np.abs(outputs - true_posteriors).mean()
print(f"The softmax outputs are {mean_absolute_error:.3f} from the true posteriors, on average.")
left.plot(grid, outputs, linewidth=2.5, label=[f"output {k}" for k in range(3)])
left.plot(grid, true_posteriors, "k--", linewidth=1, label=["true posterior", None, None])
left.set(xlabel="x", ylabel="probability", title="Softmax outputs against Bayes' rule")
left.legend()

# The initial line classifies every sample correctly. Distant samples have a large squared error,
# and reducing it misclassifies samples near the boundary.
x = np.concatenate([rng.uniform(-2, -0.2, 50), rng.uniform(0.2, 2, 35), rng.uniform(8, 12, 15)])
x, y = tg.tensor(x[:, None]).float(), tg.tensor(np.sign(x)[:, None]).float()
linear_model = nn.Linear(1, 1)
linear_model.load_state_dict({"weight": tg.tensor([[0.4]]), "bias": tg.tensor([0.0])})
error_counts = []


def count_errors(history):
    error_counts.append((linear_model(x).sign() != y).sum().item())


optimizer = optim.SGD(linear_model.parameters(), lr=0.01)
mse = tg.fit(
    linear_model, nn.MSELoss(), optimizer, x, y, epochs=150, callback=count_errors
).train_loss
print(f"The MSE went from {mse[0]:.2f} to {mse[-1]:.2f}.")
print(f"The misclassification count went from {error_counts[0]} to {error_counts[-1]}.")
epochs = np.arange(1, len(mse) + 1)
right.plot(epochs, mse)
right.set(xlabel="epoch", xscale="log", title="The MSE falls while the errors rise")
right.set_ylabel("mean squared error", color="C0")
error_axis = right.twinx()
error_axis.plot(epochs, error_counts, "C3")
error_axis.set_ylabel("rows misclassified, of 100", color="C3")
figure.savefig("posteriors.png")
print("Saved posteriors.png")
