"""Each layer multiplies the gradient by its weights and by its activation's derivative. The
sigmoid's derivative is at most 1/4, so the gradient vanishes in a deep network's first layers.
"""

import matplotlib.pyplot as plt

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn

tg.manual_seed(0)
x, y = tg.randn(200, 32), tg.randn(200, 32)


def build_deep_network(activation, kaiming_nonlinearity=None):
    layers = []
    for _ in range(10):
        layers += [nn.Linear(32, 32), activation()]
        if kaiming_nonlinearity:
            nn.init.kaiming_normal_(layers[-2].weight, nonlinearity=kaiming_nonlinearity)
    return nn.Sequential(*layers[:-1])


models = {
    "sigmoid": build_deep_network(nn.Sigmoid),
    "tanh": build_deep_network(nn.Tanh),
    "ReLU, with Kaiming's initial weights": build_deep_network(nn.ReLU, "relu"),
}
ax = learn.plot_gradient_sizes(models, nn.MSELoss(), x, y)
ax.set_title("Gradients at the start of training")
plt.savefig("vanishing_gradients.png")
print("Saved vanishing_gradients.png")
