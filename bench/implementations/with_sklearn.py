"""scikit-learn's MLP, configured to compute the same updates as the other implementations."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ..jobs import EPSILON, MOMENTUM, Job
from . import Trainer, UnsupportedJobError


def build_trainer(job: Job) -> Trainer:
    is_classification, output_count = job.loss == "cross_entropy", job.widths[-1]
    x, y = job.data
    unsupported_features = {
        "Rprop": job.optimizer == "rprop",
        "GELU": job.activation == "gelu",
        "dropout": job.dropout,
        "explicit validation set": job.validation_row_count,
        "softmax over two classes": is_classification and output_count == 2,
        "output for an absent class": is_classification and len(np.unique(y)) < output_count,
    }
    if any(unsupported_features.values()):
        raise UnsupportedJobError(
            "scikit-learn has no "
            + ", no ".join(name for name, is_needed in unsupported_features.items() if is_needed)
        )

    # scikit-learn halves the squared error and sums it over outputs, which scales the gradient.
    gradient_scale = 1 if is_classification else output_count / 2
    model = (MLPClassifier if is_classification else MLPRegressor)(
        hidden_layer_sizes=job.widths[1:-1],
        activation="logistic" if job.activation == "sigmoid" else job.activation,
        solver=job.optimizer,
        alpha=0,
        batch_size=job.batch_size,
        learning_rate_init=job.learning_rate / gradient_scale
        if job.optimizer == "sgd"
        else job.learning_rate,
        momentum=MOMENTUM,
        nesterovs_momentum=False,
        # scikit-learn adds epsilon before Adam's bias correction, about 0.1 in the first steps.
        epsilon=EPSILON * gradient_scale * 0.1,
        shuffle=job.shuffle,
        n_iter_no_change=np.inf,
        warm_start=True,
    )
    y = y.ravel() if output_count == 1 else y

    def train(epochs: int) -> None:
        model.max_iter = epochs
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(x, y)

    train(1)  # the first fit allocates the weights, which are then replaced
    model.coefs_ = [weight.T.copy() for weight, _ in job.make_initial_layers()]
    model.intercepts_ = [bias for _, bias in job.make_initial_layers()]
    return Trainer(train, lambda: [(w.T, b) for w, b in zip(model.coefs_, model.intercepts_)])
