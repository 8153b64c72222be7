"""A training step of ViT-S/16 in plain JAX, on uint8 pictures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, HEADS, PATCH, GRID, CLASSES = 12, 384, 6, 16, 14, 1000
MEAN, STD = 255 * np.float32([0.485, 0.456, 0.406]), 255 * np.float32([0.229, 0.224, 0.225])


def initial():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return 0.02 * rng.standard_normal(shape, np.float32)

    def dense(inputs, outputs, *stacked):
        return normal(*stacked, inputs, outputs), normal(*stacked, outputs)

    def norm(*stacked):
        return 1 + normal(*stacked, WIDTH), normal(*stacked, WIDTH)

    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = {name: dense(inputs * WIDTH, outputs * WIDTH, LAYERS) for name, (inputs, outputs) in sides.items()}
    return {
        "patches": dense(3 * PATCH**2, WIDTH),
        "places": normal(1 + GRID**2, WIDTH),  # The first is also the class token.
        "blocks": blocks | {"norm 1": norm(LAYERS), "norm 2": norm(LAYERS)},
        "norm": norm(),
        "head": dense(WIDTH, CLASSES),
    }


def dense(x, weights):
    return x @ weights[0] + weights[1]


def norm(x, weights):
    return jax.nn.standardize(x.astype(np.float32)).astype(x.dtype) * weights[0] + weights[1]


def block(x, weights):
    heads = dense(norm(x, weights["norm 1"]), weights["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
    x += dense(jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2)).reshape(x.shape), weights["out"])
    return x + dense(jax.nn.gelu(dense(norm(x, weights["norm 2"]), weights["up"])), weights["down"]), None


def loss(weights, images, labels):
    on_cpu = jax.default_backend() == "cpu"
    weights, x = jax.tree.map(
        lambda array: array.astype(np.float32 if on_cpu else jnp.bfloat16), (weights, (images - MEAN) / STD)
    )
    x = x.reshape(-1, GRID, PATCH, GRID, 3 * PATCH).swapaxes(2, 3).reshape(len(x), GRID**2, -1)
    x = jnp.pad(dense(x, weights["patches"]), ((0, 0), (1, 0), (0, 0))) + weights["places"]
    x, _ = jax.lax.scan(block, x, weights["blocks"], unroll=not on_cpu)
    logits = dense(norm(x[:, 0], weights["norm"]), weights["head"]).astype(np.float32)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(axis=1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def step(weights, images, labels):
    value, gradients = jax.value_and_grad(loss)(weights, images, labels)
    return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, weights, gradients), value
