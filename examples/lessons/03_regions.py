"""First-layer units define half-planes, the second layer intersects them into convex regions, and
the third forms unions: 2 units solve XOR, 3 enclose a triangle, and 6-2-1 encloses two. Training
may find other weights than this construction, because a smooth unit also affects the decision
boundary far from its own line.
"""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn, optim

points = np.random.default_rng(0).uniform(-1, 1, (700, 2))
xor_inputs = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])


def make_triangle(centre, radius, rotation=0.0):
    """Return the weights and biases of three half-planes whose intersection is a triangle."""
    angles = rotation + np.radians([30, 150, 270])
    outward = np.column_stack([np.cos(angles), np.sin(angles)])
    return -outward, radius + outward @ centre


def is_inside(weights, biases):
    return (points @ weights.T + biases > 0).all(axis=1)


def build_network(*widths):
    layers = []
    for fan_in, fan_out in pairwise([2, *widths]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def train_best_network(x, y, *widths):
    """Return the best of 12 initializations, since minimal networks often reach local minima."""
    final_losses = {}
    for seed in range(12):
        tg.manual_seed(seed)
        model = build_network(*widths)
        optimizer = optim.Adam(model.parameters(), lr=0.05)
        history = tg.fit(model, nn.BCEWithLogitsLoss(), optimizer, x, y[:, None], epochs=3000)
        final_losses[model] = history.train_loss[-1]
    return min(final_losses, key=final_losses.get)


def build_fixed_network(first, second):
    """Set six sides, an AND per triangle and an OR. Large weights make tanh a step function."""
    model = build_network(6, 2, 1)
    sides = np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]])
    and_layer = [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], [-2, -2]
    for param, values in zip(model.parameters(), [*sides, *and_layer, [[1, 1]], [1]]):
        param.data.copy_(1000 * tg.tensor(values))
    return model


triangles = make_triangle([-0.5, -0.45], 0.25, 0.2), make_triangle([0.45, 0.45], 0.25, 0.9)
xor_labels = xor_inputs[:, 0] != xor_inputs[:, 1]
in_one_triangle = is_inside(*make_triangle([0, -0.2], 0.45))
in_two_triangles = is_inside(*triangles[0]) | is_inside(*triangles[1])
problems = {
    "XOR\n2-1 units, trained": (
        train_best_network(xor_inputs, xor_labels, 2, 1),
        xor_inputs,
        xor_labels,
    ),
    "A triangle\n3-1 units, trained": (
        train_best_network(points, in_one_triangle, 3, 1),
        points,
        in_one_triangle,
    ),
    "Two regions\n6-2-1 units, fixed weights": (
        build_fixed_network(*triangles),
        points,
        in_two_triangles,
    ),
    "Two regions\n6-2-1 units, trained": (
        train_best_network(points, in_two_triangles, 6, 2, 1),
        points,
        in_two_triangles,
    ),
}

accuracies = {}
figure, axes = plt.subplots(1, 4, figsize=(15, 4.5), layout="constrained")
for ax, (name, (model, x, y)) in zip(axes, problems.items()):
    accuracies[name] = ((model(tg.tensor(x).float())[:, 0] > 0).numpy() == y).mean()
    learn.plot_decision_regions(model, x, y.astype(int), ax, threshold=0).set_title(name)
    print(name.replace("\n", ", ") + f": {accuracies[name]:.1%} accuracy")
figure.savefig("regions.png")
print("Saved regions.png")
