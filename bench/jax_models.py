"""The models of `bench/models.py` in JAX, with the whole training loop under one `jit`.

Each function takes the parameters by their PyTorch names, and a batch, and returns the loss. Random
numbers are drawn beforehand and follow the batch. `buffers` receives the running statistics.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .implementations.with_jax import apply_adam


def linear(params, name, x):
    """Weights are stored as (inputs, outputs), so that XLA does not transpose them."""
    y = x @ params[f"{name}.weight"]
    return y + params[f"{name}.bias"] if f"{name}.bias" in params else y


def mlp(params, name, x, activation=jax.nn.relu):
    for index in (0, 2):
        x = activation(linear(params, f"{name}.{index}", x))
    return linear(params, f"{name}.4", x)


def normalize(params, name, x, axis=-1):
    x = (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def batch_norm(params, buffers, name, x):
    for key, statistic in (("running_mean", x.mean(0)), ("running_var", x.var(0, ddof=1))):
        buffers[f"{name}.{key}"] = 0.9 * buffers[f"{name}.{key}"] + 0.1 * statistic
    return normalize(params, name, x, axis=0)


def cross_entropy(logits, labels):
    one_hot = jax.nn.one_hot(labels, logits.shape[-1])
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * one_hot, axis=-1))


def compute_physics_loss(params, buffers, t, initial_time):
    network, ones = partial(mlp, params, "net", activation=jnp.tanh), jnp.ones_like(t)
    (u, u_t), (_, u_tt) = jax.jvp(lambda t: jax.jvp(network, [t], [ones]), [t], [ones])
    residual = u_tt + 0.5 * u_t + 9 * u
    return 0.01 * jnp.mean(residual**2) + jnp.mean((network(initial_time) - 1) ** 2)


def compute_stack_loss(params, buffers, x, y):
    hidden = jnp.tanh(x @ params["w1"] + params["b1"])
    return jnp.mean((hidden @ params["w2"] + params["b2"] - y) ** 2)


def compute_ensemble_loss(params, buffers, x, y):
    x = x[:, None]
    for name in ("layers.0", "layers.1", "head"):
        x = linear(params, f"{name}.linear", x * params[f"{name}.input_scale"])
        x = x * params[f"{name}.output_scale"] + params[f"{name}.bias"]
        x = x if name == "head" else jax.nn.relu(x)
    return cross_entropy(x, y[:, None])


def compute_periodic_loss(params, buffers, x, y):
    angles = 2 * math.pi * params["frequencies"] * x[..., None]
    features = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    embeddings = jnp.einsum("bfi,fio->bfo", features, params["projection"])
    return jnp.mean((mlp(params, "net", embeddings.reshape(len(x), -1), jax.nn.mish) - y) ** 2)


def compute_embedding_loss(params, buffers, categories, x, y):
    columns = [params[f"embeddings.{index}.weight"][categories[:, index]] for index in range(3)]
    x = jnp.concatenate([*columns, batch_norm(params, buffers, "input_norm", x)], axis=1)
    x = batch_norm(params, buffers, "net.2", jax.nn.relu(linear(params, "net.0", x)))
    return cross_entropy(linear(params, "net.3", x), y)


def compute_vae_loss(params, buffers, x, noise):
    mean, log_variance = jnp.split(mlp(params, "encoder", x), 2, axis=1)
    logits = mlp(params, "decoder", mean + jnp.exp(0.5 * log_variance) * noise)
    reconstruction = jnp.sum(jax.nn.softplus(logits) - x * logits)
    divergence = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance))
    return (reconstruction + divergence) / len(x)


def compute_runge_kutta_loss(params, buffers, state, target, dt=0.2):
    def field(x):
        return linear(params, "field.2", jnp.tanh(linear(params, "field.0", x)))

    for _ in range(5):
        k1 = field(state)
        k2 = field(state + dt / 2 * k1)
        k3 = field(state + dt / 2 * k2)
        k4 = field(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return jnp.mean((state - target) ** 2)


def compute_residual_loss(params, buffers, x, y, masks):
    x = linear(params, "stem", x)
    for index, mask in enumerate(masks):
        hidden = linear(params, f"blocks.{index}.1", normalize(params, f"blocks.{index}.0", x))
        x += linear(params, f"blocks.{index}.4", jax.nn.gelu(hidden, approximate=False) * mask)
    return cross_entropy(linear(params, "head.1", normalize(params, "head.0", x)), y)


def compute_attention_loss(params, buffers, x, y):
    query, key, value = (
        linear(params, name, x).reshape(*x.shape[:2], 4, 8) for name in ("query", "key", "value")
    )
    weights = jax.nn.softmax(jnp.einsum("bihd,bjhd->bhij", query, key) / math.sqrt(8))
    context = jnp.einsum("bhij,bjhd->bihd", weights, value).reshape(x.shape)
    return cross_entropy(linear(params, "head", normalize(params, "norm", x + context).mean(1)), y)


LOSS_FUNCTIONS = {
    "physics": compute_physics_loss,
    "stack": compute_stack_loss,
    "ensemble": compute_ensemble_loss,
    "periodic": compute_periodic_loss,
    "embedding": compute_embedding_loss,
    "vae": compute_vae_loss,
    "runge-kutta": compute_runge_kutta_loss,
    "residual": compute_residual_loss,
    "attention": compute_attention_loss,
}

# The random numbers of one step: from a JAX key, and from the generator of a PyTorch-like library.
SAMPLERS = {
    "vae": (lambda key: jax.random.normal(key, (50, 8)), lambda torch: torch.randn(50, 8)),
    "residual": (
        lambda key: jax.random.bernoulli(key, 0.9, (3, 48, 80)) / jnp.float32(0.9),
        lambda torch: [torch.nn.functional.dropout(torch.ones(48, 80), 0.1) for _ in range(3)],
    ),
}


def make_training_function(models: ModuleType, name: str) -> Callable[..., float]:
    """Return `train(epochs, is_reproducing=False)`, which returns the last epoch's mean loss.

    The weights and batches are those of model `name` in the loaded module `models`. If
    `is_reproducing`, so are the random numbers, which JAX otherwise draws inside the loop.
    """
    model, batches = models.make_model_and_batches(name)
    data = [jnp.asarray(np.stack(column)) for column in zip(*batches)]
    params = {key: tensor.detach().numpy() for key, tensor in model.named_parameters()}
    for key, module in model.named_modules():
        if isinstance(module, models.nn.Linear):
            params[f"{key}.weight"] = params[f"{key}.weight"].T.copy()
    buffers = {key: tensor.numpy() for key, tensor in model.named_buffers() if "running" in key}
    moments = {key: (np.zeros_like(array), np.zeros_like(array)) for key, array in params.items()}
    state = jax.tree.map(jnp.array, (params, moments, buffers, np.float32(0)))
    sample_with_key, sample_with_library = SAMPLERS.get(name, (None, None))

    def compute_loss(params, buffers, batch):
        buffers = dict(buffers)
        return LOSS_FUNCTIONS[name](params, buffers, *batch), buffers

    def run_step(state, batch):
        params, moments, buffers, step_count = state
        if sample_with_key and len(batch) == len(data):
            key = jax.random.fold_in(jax.random.key(0), step_count.astype(jnp.int32))
            batch = [*batch, sample_with_key(key)]
        (loss, buffers), grads = jax.value_and_grad(compute_loss, has_aux=True)(
            params, buffers, batch
        )
        update = partial(apply_adam, models.LEARNING_RATE, step_count + 1)
        updates = {key: update(params[key], grads[key], moments[key]) for key in params}
        params, moments = ({key: pair[i] for key, pair in updates.items()} for i in range(2))
        return (params, moments, buffers, step_count + 1), loss

    @partial(jax.jit, donate_argnums=0)
    def run_epochs(state, epochs, data):
        def run_epoch(_, carry):
            state, losses = lax.scan(run_step, carry[0], data)
            return state, losses.mean()

        return lax.fori_loop(0, epochs, run_epoch, (state, jnp.float32(0)))

    def train(epochs, is_reproducing=False):
        nonlocal state
        if is_reproducing and sample_with_library:
            for _ in range(epochs):
                noise = np.array([sample_with_library(models.torch) for _ in batches])
                state, loss = run_epochs(state, 1, [*data, noise])
        else:
            state, loss = run_epochs(state, epochs, data)
        return float(loss)

    return train
