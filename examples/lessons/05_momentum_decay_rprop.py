"""On an ill-conditioned quadratic, gradient descent oscillates along the steep axis and converges
slowly along the flat one. Momentum and learning-rate decay damp the oscillation, and Rprop adapts a
step size for each weight.
"""

import matplotlib.pyplot as plt

from tinygrad_mlp import learn, optim
from tinygrad_mlp.optim.lr_scheduler import InverseTimeLR


def compute_quadratic_loss(w):
    return 0.5 * w[0] ** 2 + 10 * w[1] ** 2


optimizers = {
    "gradient descent": lambda params: optim.SGD(params, lr=0.095),
    # dw = -rate * (1 - a) * g + a * dw_prev, with a = 0.7
    "momentum": lambda params: optim.SGD(params, lr=0.095 * (1 - 0.7), momentum=0.7),
    "inverse-time decay": lambda params: InverseTimeLR(optim.SGD(params, lr=0.095), tau=15),
    "Rprop": lambda params: optim.Rprop(params, lr=0.2),
}
final_losses = {}
figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
for ax, (name, make_optimizer) in zip(axes.flat, optimizers.items()):
    ax.set(xlim=(-4.5, 1), ylim=(-1.2, 1.2))
    learn.plot_optimizer_paths(
        compute_quadratic_loss, {name: make_optimizer}, start=(-4, 1), steps=25, ax=ax
    )
    final_losses[name] = compute_quadratic_loss(ax.lines[0].get_xydata()[-1])
    ax.set_title(f"{name}: loss {final_losses[name]:.2g} after 25 steps")
    ax.get_legend().remove()
    print(ax.get_title())
figure.savefig("momentum_decay_rprop.png")
print("Saved momentum_decay_rprop.png")
