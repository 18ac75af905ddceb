"""JAX, with one step under `jit` and with the whole training loop under `jit`."""

import os
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..jobs import (
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    RPROP_ETA_MINUS,
    RPROP_ETA_PLUS,
    RPROP_MAX_STEP,
    RPROP_MIN_STEP,
    Job,
    Layers,
)
from . import Trainer, UnsupportedJobError, make_python_loop

SMALL_LOOP_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536"
ACTIVATIONS = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


class State(NamedTuple):
    """The training state. Unused fields are None, because each array adds dispatch overhead."""

    params: list[Array]  # weight, bias, weight, bias...
    slots: list[tuple[Array, ...]]  # the optimizer state of each parameter
    step_count: Array | None
    key: Array | None


def make_initial_state(job: Job) -> State:
    jax.config.update("jax_enable_x64", job.dtype == "float64")
    arrays = [array.T.copy() for layer in job.make_initial_layers() for array in layer]
    fill_values = {"sgd": [0], "adam": [0, 0], "rprop": [0, job.learning_rate]}[job.optimizer]
    slots = [
        tuple(np.full_like(array, fill_value) for fill_value in fill_values) for array in arrays
    ]
    step_count = np.zeros((), job.dtype) if job.optimizer == "adam" else None
    key = jax.random.PRNGKey(0) if job.dropout or job.shuffle else None
    return jax.device_put(State(arrays, slots, step_count, key))


def extract_layers(state: State) -> Layers:
    arrays = [np.array(array).T for array in state.params]
    return list(zip(arrays[::2], arrays[1::2]))


def multiply_matrices(x: Array, weight: Array) -> Array:
    """With SMALL_LOOP_FLAG, a tiny product is a sum: XLA fuses no loop that contains a `dot`."""
    if SMALL_LOOP_FLAG in os.environ.get("XLA_FLAGS", "") and 1 < len(x) <= 256 / weight.size:
        return (x[:, :, None] * weight).sum(1)
    return x @ weight


def compute_loss(
    job: Job, params: list[Array], x: Array, y: Array, key: Array | None = None
) -> Array:
    for i in range(0, len(params) - 2, 2):
        x = ACTIVATIONS[job.activation](multiply_matrices(x, params[i]) + params[i + 1])
        if key is not None:
            uniform_samples = jax.random.uniform(jax.random.fold_in(key, i), x.shape, jnp.float32)
            x = jnp.where(uniform_samples >= job.dropout, x / (1 - job.dropout), 0)
    out = multiply_matrices(x, params[-2]) + params[-1]
    if job.loss == "mse":
        return jnp.mean((out - y) ** 2)
    return -jnp.sum(jax.nn.log_softmax(out) * jax.nn.one_hot(y, out.shape[1])) / len(y)


def apply_adam(
    learning_rate: float, t: Array, p: Array, g: Array, slots: tuple
) -> tuple[Array, tuple]:
    first_moment = BETA1 * slots[0] + (1 - BETA1) * g
    second_moment = BETA2 * slots[1] + (1 - BETA2) * g * g
    step_size, correction = learning_rate / (1 - BETA1**t), 1 / (1 - BETA2**t)
    step = step_size * first_moment / (jnp.sqrt(second_moment * correction) + EPSILON)
    return p - step, (first_moment, second_moment)


def update_parameter(
    job: Job, t: Array | None, p: Array, g: Array, slots: tuple
) -> tuple[Array, tuple]:
    if job.optimizer == "sgd":
        velocity = MOMENTUM * slots[0] + g
        return p - job.learning_rate * velocity, (velocity,)
    if job.optimizer == "adam":
        return apply_adam(job.learning_rate, t, p, g, slots)
    previous_sign, step_size = slots
    sign_product = jnp.sign(g) * previous_sign
    step_size = jnp.where(
        sign_product > 0,
        step_size * RPROP_ETA_PLUS,
        jnp.where(sign_product < 0, step_size * RPROP_ETA_MINUS, step_size),
    )
    step_size = jnp.clip(step_size, RPROP_MIN_STEP, RPROP_MAX_STEP)
    direction = jnp.where(sign_product < 0, 0, jnp.sign(g))
    return p - direction * step_size, (direction, step_size)


def compute_step(job: Job, state: State, x: Array, y: Array) -> tuple[State, Array]:
    key, dropout_key = jax.random.split(state.key) if job.dropout else (state.key, None)
    step_count = None if state.step_count is None else state.step_count + 1
    loss, grads = jax.value_and_grad(partial(compute_loss, job))(state.params, x, y, dropout_key)
    params, slots = zip(
        *map(
            partial(update_parameter, job, step_count),
            state.params,
            grads,
            state.slots,
            strict=False,
        )
    )
    return State(list(params), list(slots), step_count, key), loss


def build_step_trainer(job: Job) -> Trainer:
    state = make_initial_state(job)
    jitted_step = jax.jit(partial(compute_step, job), donate_argnums=0)
    jitted_loss = jax.jit(partial(compute_loss, job))

    def take_step(x: Any, y: Any) -> None:
        nonlocal state
        state, _ = jitted_step(state, x, y)

    # For a batch used once, passing the ndarray is faster than calling device_put first.
    convert = np.asarray if job.shuffle else jax.device_put
    run_loop = make_python_loop(
        job, take_step, lambda x, y: jitted_loss(state.params, x, y), convert
    )

    def train(epochs: int) -> None:
        run_loop(epochs)
        jax.block_until_ready(state)

    return Trainer(train, lambda: extract_layers(state))


def build_loop_trainer(job: Job, unroll: int = 1, model_count: int = 0) -> Trainer:
    """Compile the whole loop. `unroll` applies only to batch size 1, where it is faster.

    With `model_count`, the loop is vectorized over that many models, each with its own random key.
    """
    state = make_initial_state(job)
    if model_count:
        keys = None if state.key is None else jax.random.split(state.key, model_count)
        state = jax.tree.map(lambda x: jnp.stack([x] * model_count), state)._replace(key=keys)
    data = jax.device_put((job.data, job.validation))
    full_batch_count, last_batch_size = divmod(job.row_count, job.batch_size)

    def run_epoch(state: State, x: Array, y: Array) -> State:
        if job.batch_size == job.row_count:
            return compute_step(job, state, x, y)[0]
        if job.shuffle:
            key, order_key = jax.random.split(state.key)
            state, order = state._replace(key=key), jax.random.permutation(order_key, job.row_count)

        def train_on_batch(state: State, start: Any, batch_size: int) -> State:
            slice_batch = partial(
                lax.dynamic_slice_in_dim, start_index=start, slice_size=batch_size
            )
            batch = (
                (x[slice_batch(order)], y[slice_batch(order)])
                if job.shuffle
                else (slice_batch(x), slice_batch(y))
            )
            return compute_step(job, state, *batch)[0]

        state = lax.fori_loop(
            0,
            full_batch_count,
            lambda i, state: train_on_batch(state, i * job.batch_size, job.batch_size),
            state,
            unroll=unroll if job.batch_size == 1 else 1,
        )
        return (
            train_on_batch(state, job.row_count - last_batch_size, last_batch_size)
            if last_batch_size
            else state
        )

    def run_epochs(state: State, epochs: int, training: tuple, validation: tuple | None) -> tuple:
        def body(_: Array, carry: tuple) -> tuple:
            state, best_loss = run_epoch(carry[0], *training), carry[1]
            if validation:  # returning the loss prevents its elimination as dead code
                best_loss = jnp.minimum(best_loss, compute_loss(job, state.params, *validation))
            return state, best_loss

        return lax.fori_loop(0, epochs, body, (state, jnp.array(jnp.inf, job.dtype)))

    run = jax.vmap(run_epochs, (0, None, None, None)) if model_count else run_epochs
    jitted_run = jax.jit(run, donate_argnums=0)

    def train(epochs: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(jitted_run(state, epochs, *data))

    def get_layers() -> Layers:
        return extract_layers(jax.tree.map(lambda x: x[-1], state) if model_count else state)

    return Trainer(train, get_layers)


def build_fused_loop_trainer(job: Job, unroll: int) -> Trainer:
    """Raise the size threshold below which XLA compiles a loop into a single kernel.

    XLA reads this internal flag once, when the process first uses JAX.
    """
    if job.size_class == "large":
        raise UnsupportedJobError("the XLA flag affects only small loops")
    if SMALL_LOOP_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {SMALL_LOOP_FLAG}".strip()
    return build_loop_trainer(job, unroll)
