"""Fitting a noisy parabola. Networks do not extrapolate, a tanh network without biases is an odd
function, and least squares on the right features has the lowest test error.
"""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

rng = np.random.default_rng(0)
tg.manual_seed(0)
x = np.linspace(-3, 3, 100)[:, None]
y = x**2 + rng.normal(0, 0.5, x.shape)
TRAIN_INDICES = {"first 30": np.arange(30), "random 30": rng.permutation(100)[:30]}
INPUTS = {"x": x, "x and 1": np.hstack([x, x**0]), "x and x^2": np.hstack([x, x**2])}
EXPERIMENTS = [
    ("first 30", "x", [13]),
    ("random 30", "x", [10, 10]),
    ("random 30", "x and 1", [30]),
    ("random 30", "x and x^2", None),
    ("random 30", "x and x^2", [10, 10, 10]),
    ("first 30", "x and x^2", None),
    ("first 30", "x and x^2", [2]),
]


def fit_least_squares(inputs, train_indices):
    return inputs @ np.linalg.lstsq(inputs[train_indices], y[train_indices])[0]


def fit_network(inputs, train_indices, widths):
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out, bias=False), nn.Tanh()]
        nn.init.uniform_(layers[-2].weight, 0, 1)
    model = nn.Sequential(*layers[:-1])
    optimizer = optim.NormalizedGD(model.parameters(), lr=0.01)
    tg.fit(
        model,
        nn.MSELoss(reduction="sum"),
        optimizer,
        inputs[train_indices],
        y[train_indices],
        epochs=1000,
    )
    return model(tg.tensor(inputs).float()).detach().numpy()


test_errors = []
figure, axes = plt.subplots(2, 4, figsize=(13, 6), sharey=True, layout="constrained")
print(f"{'training rows':15}{'model':29}{'training error':>15}{'test error':>12}")
for ax, (split_name, features, hidden_widths) in zip(axes.flat, EXPERIMENTS):
    inputs, train_indices = INPUTS[features], TRAIN_INDICES[split_name]
    widths = hidden_widths and [inputs.shape[1], *hidden_widths, 1]
    predictions = (
        fit_network(inputs, train_indices, widths)
        if widths
        else fit_least_squares(inputs, train_indices)
    )
    name = f"{'-'.join(map(str, widths)) if widths else 'least squares'} on {features}"
    squared_errors = (predictions - y) ** 2
    test_errors.append(np.delete(squared_errors, train_indices).sum())
    print(
        f"{split_name:15}{name:29}{squared_errors[train_indices].sum():15.1f}{test_errors[-1]:12.1f}"
    )
    ax.plot(x, y, ".", color="0.7", label="test rows")
    ax.plot(x[train_indices], y[train_indices], "C0.", label="training rows")
    ax.plot(x, predictions, "C3", label="model")
    ax.set(xlabel="x", title=f"{name}\n{split_name}: test error {test_errors[-1]:.0f}")
axes[0, 0].set_ylabel("y")
axes[1, 0].set_ylabel("y")
axes[1, 3].set_axis_off()
axes[1, 3].legend(*ax.get_legend_handles_labels(), loc="center", fontsize="large")
figure.savefig("parabola.png")
print("Saved parabola.png")
