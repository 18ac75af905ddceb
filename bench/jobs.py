"""Training jobs: network topologies, synthetic data and initial weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

# Low enough that a million steps neither diverge nor produce subnormal gradients.
LEARNING_RATES = {"sgd": 1e-3, "adam": 1e-4, "rprop": 1e-3}
# The other hyperparameters. Those of Adam and Rprop are PyTorch's defaults.
MOMENTUM = 0.9
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
RPROP_ETA_MINUS, RPROP_ETA_PLUS, RPROP_MIN_STEP, RPROP_MAX_STEP = 0.5, 1.2, 1e-6, 50.0

Layers = list[tuple[np.ndarray, np.ndarray]]  # (weight of shape (outputs, inputs), bias)


@dataclass(frozen=True)
class Job:
    """A network, a data set and training settings. Equal fields give equal data and weights."""

    workload: str
    widths: tuple[int, ...]
    row_count: int
    batch_size: int
    loss: str  # "mse" or "cross_entropy"
    optimizer: str = "sgd"
    activation: str = "tanh"
    dtype: str = "float32"
    dropout: float = 0.0
    shuffle: bool = False
    validation_row_count: int = 0

    @property
    def name(self) -> str:
        return f"{self.workload}/{self.optimizer}"

    @property
    def learning_rate(self) -> float:
        return LEARNING_RATES[self.optimizer]

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.row_count // self.batch_size)

    @property
    def flops_per_step(self) -> float:
        """Matmul FLOPs: three per layer, minus the unused gradient of the network's input."""
        sizes = [input_count * output_count for input_count, output_count in pairwise(self.widths)]
        return 2 * (3 * sum(sizes) - sizes[0]) * self.row_count / self.steps_per_epoch

    @property
    def size_class(self) -> str:
        return "small" if self.flops_per_step < 5e6 else "large"

    def count_epochs(self, step_count: int) -> int:
        return -(-step_count // self.steps_per_epoch)

    def disable_randomness(self) -> Job:
        """Return a copy without dropout and shuffling, whose random streams are per library."""
        return replace(self, dropout=0.0, shuffle=False)

    def format_description(self) -> str:
        features = {
            f"dropout {self.dropout}": self.dropout,
            "shuffled": self.shuffle,
            "validated": self.validation_row_count,
        }
        shape = "-".join(map(str, self.widths))
        parts = [
            shape,
            self.activation,
            self.loss,
            self.dtype,
            f"batch {self.batch_size}/{self.row_count}",
        ]
        return ", ".join(parts + [text for text, is_enabled in features.items() if is_enabled])

    def make_initial_layers(self) -> Layers:
        rng = np.random.default_rng(0)
        layers = []
        for fan_in, fan_out in pairwise(self.widths):
            weight = rng.uniform(-1, 1, (fan_out, fan_in)) / fan_in**0.5
            bias = rng.uniform(-1, 1, fan_out) / fan_in**0.5
            layers.append((weight.astype(self.dtype), bias.astype(self.dtype)))
        return layers

    @cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self._generate_data(self.row_count, seed=1)

    @cached_property
    def validation(self) -> tuple[np.ndarray, np.ndarray] | None:
        return (
            self._generate_data(self.validation_row_count, seed=2)
            if self.validation_row_count
            else None
        )

    def iterate_batches(
        self, rng: np.random.Generator | None = None
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield one epoch of (x, y), shuffled if `rng` is given. The last batch may be smaller."""
        x, y = self.data
        order = rng.permutation(self.row_count) if rng else None
        for start in range(0, self.row_count, self.batch_size):
            indices = slice(start, start + self.batch_size)
            if order is not None:
                indices = order[indices]
            yield x[indices], y[indices]

    def _generate_data(self, row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Generate a smooth function of the inputs, plus noise that keeps the loss above zero."""
        if self.workload == "xor":
            truth_table = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], self.dtype)
            return truth_table[:, :2].copy(), truth_table[:, 2:].copy()
        input_count, output_count = self.widths[0], self.widths[-1]
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((row_count, input_count), dtype=self.dtype)
        target_weights = np.random.default_rng(3).standard_normal(
            (input_count, output_count), dtype=self.dtype
        )
        # Avoids BLAS, whose buffers add to peak memory.
        projections = np.einsum("ri,io->ro", x, target_weights)
        signal = x * x if self.workload == "parabola" else np.sin(projections / input_count**0.5)
        y = signal + 0.5 * rng.standard_normal((row_count, output_count), dtype=self.dtype)
        return x, y if self.loss == "mse" else y.argmax(axis=1)


WORKLOADS = {
    job.workload: job
    for job in [
        Job("xor", (2, 4, 1), row_count=4, batch_size=4, loss="mse"),
        Job("online", (8, 16, 1), row_count=1000, batch_size=1, loss="mse"),
        Job("parabola", (1, 30, 1), row_count=30, batch_size=30, loss="mse"),
        Job("tabular", (32, 64, 64, 10), row_count=2048, batch_size=32, loss="cross_entropy"),
        Job("fullbatch", (4, 32, 16, 4), row_count=10_000, batch_size=10_000, loss="mse"),
        Job("mnist", (784, 128, 10), row_count=6400, batch_size=64, loss="cross_entropy"),
        Job("wide", (1024, 1024, 1024, 10), row_count=5120, batch_size=256, loss="cross_entropy"),
    ]
}


def make_standard_jobs() -> list[Job]:
    """Cross the workloads with the optimizers. Rprop runs on full-batch workloads only."""
    return [
        replace(job, optimizer=optimizer)
        for job in WORKLOADS.values()
        for optimizer in LEARNING_RATES
        if optimizer != "rprop" or job.batch_size == job.row_count
    ]


def make_random_job(seed: int, index: int) -> Job:
    """Generate job number `index` of `seed`, with shapes that no kernel was tuned for."""
    rng = np.random.default_rng([seed, index])

    def sample_log_uniform(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    optimizer = list(LEARNING_RATES)[index % len(LEARNING_RATES)]
    # With cross-entropy, Rprop grows the logits without bound and the gradients become subnormal.
    loss = "mse" if optimizer == "rprop" or rng.random() < 0.4 else "cross_entropy"
    max_width = int(rng.choice([24, 80, 400]))
    hidden_widths = [
        sample_log_uniform(max_width // 6, max_width) | 1 for _ in range(rng.integers(2, 5))
    ]
    output_count = sample_log_uniform(1, 8) if loss == "mse" else sample_log_uniform(2, 20)
    if optimizer == "rprop":
        row_count = batch_size = sample_log_uniform(50, 3000)
    else:
        batch_size = sample_log_uniform(2, 300)
        row_count = int(batch_size * rng.uniform(20, 60))
    return Job(
        f"random{index}",
        (sample_log_uniform(3, max_width), *hidden_widths, output_count),
        row_count,
        batch_size,
        loss,
        optimizer,
        activation=str(rng.choice(["tanh", "relu", "sigmoid", "gelu"])),
        dtype="float64" if rng.random() < 0.3 else "float32",
        dropout=0.2 if optimizer != "rprop" and rng.random() < 0.4 else 0.0,
        shuffle=batch_size < row_count and rng.random() < 0.7,
        validation_row_count=row_count // 5 if rng.random() < 0.5 else 0,
    )
