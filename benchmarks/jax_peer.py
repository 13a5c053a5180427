"""The benchmark Llama in JAX on two CPU devices, beside `meshwright bench`, in fp32.

    pip install jax optax      # into any environment, whose Python is given here
    python benchmarks/jax_peer.py PYTHON_WITH_JAX

The two run in turns, three times for each lane. JAX has one process, with every core of the
machine, so compare them only where there are two cores.
"""

import json
import os
import statistics
import subprocess
import sys
import time

WIDTH, INNER, VOCABULARY, LAYERS, HEADS, ROWS, LENGTH = 512, 1408, 4096, 4, 8, 8, 128
STEPS, TURNS = 5, 3


def jax_seconds(lane):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh, random = Mesh(np.array(jax.devices()), ("ranks",)), np.random.default_rng(0)

    def placed(array, split=None):
        axes = ["ranks" if dim == split else None for dim in range(array.ndim)]
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

    def matrix(rows, columns, split):
        drawn = 0.02 * random.standard_normal((rows, columns), np.float32)
        return placed(drawn, split if lane == "tp" else None)

    def ones():
        return placed(np.ones(WIDTH, np.float32))

    def layer():
        columns = {name: matrix(WIDTH, WIDTH, 1) for name in "qkv"}
        columns |= {name: matrix(WIDTH, INNER, 1) for name in ("gate", "up")}
        rows = {"o": matrix(WIDTH, WIDTH, 0), "down": matrix(INNER, WIDTH, 0)}
        return {**columns, **rows, "first": ones(), "second": ones()}

    def norm(x, weight):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight

    half = WIDTH // HEADS // 2
    angles = (np.arange(LENGTH)[:, None, None] * 10000 ** (-np.arange(half) / half)).astype("f")

    def turned(x):
        a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def loss(weights, ids):
        x = weights["table"][ids]
        for own in weights["layers"]:
            h = norm(x, own["first"])
            q, k, v = ((h @ own[name]).reshape(ROWS, LENGTH, HEADS, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
            x = x + mixed.reshape(x.shape) @ own["o"]
            h = norm(x, own["second"])
            x = x + (jax.nn.silu(h @ own["gate"]) * (h @ own["up"])) @ own["down"]
        logits = norm(x, weights["norm"]) @ weights["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    def step(weights, state, ids):
        value, gradients = jax.value_and_grad(loss)(weights, ids)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights = {"table": matrix(VOCABULARY, WIDTH, 0), "head": matrix(WIDTH, VOCABULARY, 1)}
    weights |= {"norm": ones(), "layers": [layer() for _ in range(LAYERS)]}
    optimizer = optax.adamw(1e-4, weight_decay=0.01)
    state, compiled, seconds = optimizer.init(weights), jax.jit(step, donate_argnums=(0, 1)), []
    ids = placed(random.integers(VOCABULARY, size=(ROWS, LENGTH)), 0 if lane == "dp" else None)
    for _ in range(3 + STEPS):
        began = time.perf_counter()
        weights, state, _ = jax.block_until_ready(compiled(weights, state, ids))
        seconds.append(time.perf_counter() - began)
    return seconds[3:]


def answer(*command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(python):
    for lane in "dp", "tp":
        ours, theirs = [], []
        options = ("--lanes", lane, "--contenders", "static", "--steps", str(STEPS), "--json")
        for _ in range(TURNS):
            found = answer(sys.executable, "-m", "meshwright", "bench", *options)
            ours += found["lanes"][lane]["contenders"]["static"]["seconds"]
            theirs += answer(python, __file__, "--lane", lane)
        a, b = map(statistics.median, (ours, theirs))
        print(f"{lane}: meshwright {a * 1000:.0f} ms, JAX {b * 1000:.0f} ms, ratio {b / a:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--lane"]:
        print(json.dumps(jax_seconds(sys.argv[2])))
    else:
        main(*sys.argv[1:] or [sys.executable])
