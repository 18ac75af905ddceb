"""A network that is too small underfits, and one that is too large overfits. The "grow" search
looks for the smallest topology that solves the problem.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import make_circles

from tinygrad_mlp import learn
from tinygrad_mlp.estimators import MLPClassifier
from tinygrad_mlp.selection import TopologySearch, diagnose

x, y = make_circles(150, noise=0.22, factor=0.35, random_state=0)
x_val, y_val = make_circles(1000, noise=0.22, factor=0.35, random_state=1)
shared_settings = {"activation": "tanh", "solver": "rprop", "random_state": 0}

small_model = MLPClassifier((), **shared_settings).fit(x, y)
large_model = MLPClassifier(
    (64, 64), alpha=0, tol=0, max_iter=500, early_stopping=False, **shared_settings
)
large_model.fit(x, y, X_val=x_val, y_val=y_val)
search = TopologySearch(MLPClassifier(**shared_settings), "grow", max_units=16).fit(x, y)

figure, axes = plt.subplots(2, 3, figsize=(13, 8), layout="constrained")
search_title = f"Grown to {'-'.join(map(str, search.best_topology_))} hidden units"
models = {
    "No hidden layer": small_model,
    "64-64 hidden units": large_model,
    search_title: search.best_estimator_,
}
for ax, (name, model) in zip(axes[0], models.items()):
    scores = f"training {model.score(x, y):.0%}, validation {model.score(x_val, y_val):.0%}"
    learn.plot_decision_regions(model, x, y, ax, lines=False).set_title(f"{name}\n{scores}")
    print(f"{name}: {diagnose(model, x, y, x_val, y_val)}\n")
learn.plot_confusion_matrix(small_model, x_val, y_val, axes[1, 0]).set_title(
    "Validation confusion matrix"
)
learn.plot_learning_curves(large_model, axes[1, 1]).set_title("The validation loss rises early")
axes[1, 1].set(yscale="linear", xscale="log")
learn.plot_search(search, axes[1, 2]).set_title("Topologies evaluated by the search")
figure.savefig("fit_and_growth.png")
print("Saved fit_and_growth.png")
