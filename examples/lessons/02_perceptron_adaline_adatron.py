"""Three learning rules for a linear classifier. The perceptron stops at the first separating line,
Adaline minimizes the squared error, and the Adatron maximizes the margin.
"""

import matplotlib.pyplot as plt
import numpy as np

from tinygrad_mlp import learn
from tinygrad_mlp.estimators import Adaline, Adatron, Perceptron

rng = np.random.default_rng(0)
# The distant cluster is easy to classify, but it shifts the least-squares solution.
x = np.concatenate([rng.normal(centre, 0.45, (20, 2)) for centre in ([0, 0], [2, 2], [6, 2.5])])
y = np.repeat([-1, 1, 1], 20)

models = {
    "Perceptron": Perceptron(random_state=0),
    "Adaline": Adaline(random_state=0),
    "Adatron": Adatron(),
}
margins = {}
figure, axes = plt.subplots(1, 3, figsize=(13, 3.4), layout="constrained")
print("rule        accuracy  margin (distance to the nearest sample)")
for ax, (name, model) in zip(axes, models.items()):
    model.fit(x, y)
    margins[name] = (y * model.decision_function(x)).min() / np.linalg.norm(model.coef_)
    print(f"{name:11} {model.score(x, y):8.0%}  {margins[name]:.2f}")
    plot = learn.plot_margin if name == "Adatron" else learn.plot_decision_regions
    plot(model, x, y, ax).set(title=f"{name}: margin {margins[name]:.2f}", aspect="equal")
figure.savefig("perceptron_adaline_adatron.png")
print("Saved perceptron_adaline_adatron.png")
