"""Time the mlp, minigpt and gpt2 workloads in JAX under jit, one JSON line for each.

python peer_jax.py --device cuda mlp minigpt gpt2
"""

import functools
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer_common import Scale, argument_parser, time_windows

ARGS = argument_parser(__doc__).parse_args()
jax.config.update("jax_platforms", ARGS.device)
rng = np.random.default_rng(1)
ON_GPU = ARGS.device == "cuda"
COMPUTE = jnp.bfloat16 if ON_GPU else jnp.float32
Task = tuple[Any, Callable[..., jax.Array], np.ndarray, np.ndarray]


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32) * 0.02)


def dense(inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
    return normal(inputs, outputs), jnp.zeros(outputs)


def linear(p: Any, x: jax.Array) -> jax.Array:
    return x.astype(COMPUTE) @ p[0].astype(COMPUTE) + p[1].astype(COMPUTE)


def norm(p: Any, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * p[0] + p[1]


def mlp(batch: int, width: int) -> Task:
    def forward(params: Any, x: jax.Array) -> jax.Array:
        for weight, bias in params[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ params[-1][0] + params[-1][1]

    params = [dense(784, width), dense(width, width), dense(width, 10)]
    return params, forward, rng.standard_normal((batch, 784), np.float32), rng.integers(10, size=batch)


def gpt(vocab: int, length: int, layers: int, width: int, heads: int, batch: int) -> Task:
    def affine() -> tuple[jax.Array, jax.Array]:
        return jnp.ones(width), jnp.zeros(width)

    def forward(params: Any, ids: jax.Array) -> jax.Array:
        tokens, positions, blocks, last = params
        x = tokens[ids] + positions
        for norm1, qkv, out, norm2, up, down in blocks:
            q, k, v = jnp.unstack(linear(qkv, norm(norm1, x)).reshape(batch, length, 3, heads, -1), axis=2)
            y = jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation="cudnn" if ON_GPU else "xla"
            )
            x = x + linear(out, y.reshape(x.shape))
            x = x + linear(down, jax.nn.gelu(linear(up, norm(norm2, x))))
        return (norm(last, x).astype(COMPUTE) @ tokens.astype(COMPUTE).T).astype(jnp.float32)

    blocks = [
        (
            affine(),
            dense(width, 3 * width),
            dense(width, width),
            affine(),
            dense(width, 4 * width),
            dense(4 * width, width),
        )
        for _ in range(layers)
    ]
    ids, labels = rng.integers(vocab, size=(2, batch, length))
    return (normal(vocab, width), normal(length, width), blocks, affine()), forward, ids, labels


TASKS: dict[str, Callable[[Scale, Scale], Task]] = {
    "mlp": lambda batch, width: mlp(batch(128), width(512)),
    "minigpt": lambda batch, width: gpt(65, 64, 4, 32 * width(4), width(4), batch(12)),
    "gpt2": lambda batch, width: gpt(50304, 1024, 12, 64 * width(12), width(12), batch(16)),
}


def measure(name: str) -> dict[str, object]:
    params, forward, inputs, labels = TASKS[name](ARGS.batch, ARGS.width)
    x, y = jnp.asarray(inputs), jnp.asarray(labels)
    optimizer = optax.adamw(1e-4, weight_decay=0.01)
    state = (params, optimizer.init(params))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        params, moments = state
        loss, grads = jax.value_and_grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(forward(p, x), y).mean()
        )(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    def seconds_for(count: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(count):
            state, loss = step(state, x, y)
        jax.block_until_ready((state, loss))
        return time.perf_counter() - start

    first = seconds_for(1)
    times = time_windows(seconds_for)
    return {
        "workload": name,
        "device": ARGS.device,
        "mode": "jax.jit",
        **times,
        "first_step_s": round(first, 2),
        "system": "jax",
    }


if __name__ == "__main__":
    for workload in ARGS.workloads:
        print(json.dumps(measure(workload)), flush=True)
