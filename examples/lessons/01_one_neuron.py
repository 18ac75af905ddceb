"""One neuron: a McCulloch-Pitts unit with fixed weights, and a tanh neuron that is trained."""

import matplotlib.pyplot as plt

import tinygrad_mlp as tg
from tinygrad_mlp import learn

x = tg.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
y = tg.tensor([-1.0, -1.0, -1.0, 1.0])  # AND


def apply_threshold_unit(inputs):
    """Return the sign of a weighted sum of `inputs` plus a bias."""
    return (tg.as_tensor(inputs).float() @ tg.tensor([1.0, 1.0]) - 1.5).sign()


# The derivative of sign is zero. That of tanh is not, so gradient descent can train it.
w, b = tg.tensor([-1.0, 0.5], requires_grad=True), tg.tensor(0.0, requires_grad=True)


def apply_tanh_neuron(inputs):
    return (tg.as_tensor(inputs).float() @ w + b).tanh()


losses = []
for _ in range(200):
    loss = ((apply_tanh_neuron(x) - y) ** 2).mean()
    loss.backward()
    with tg.no_grad():
        for param in (w, b):
            param -= 0.5 * param.grad
            param.grad = None
    losses.append(loss.item())

print("x1 x2  AND  unit  neuron")
for (x1, x2), target, threshold_output, tanh_output in zip(
    x, y, apply_threshold_unit(x), apply_tanh_neuron(x)
):
    print(f"{x1:2.0f} {x2:2.0f} {target:4.0f} {threshold_output:5.0f} {tanh_output:7.2f}")

figure, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
learn.plot_decision_regions(apply_threshold_unit, x, y, axes[0]).set_title(
    "Fixed weights: sign(x1 + x2 - 1.5)"
)
learn.plot_learning_curves(tg.History(losses), axes[1]).set_title("Gradient descent")
title = f"Learned: tanh({w[0]:.1f} x1 + {w[1]:.1f} x2 - {-b:.1f})"
learn.plot_decision_regions(apply_tanh_neuron, x, y, axes[2]).set_title(title)
figure.savefig("one_neuron.png")
print("Saved one_neuron.png")
