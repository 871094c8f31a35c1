"""A tiny transformer that trains on a tokenmill dataset, and resumes exactly where it stopped.

make demo && .venv/bin/python examples/train.py out/demo --steps 30 --checkpoints out/checkpoints
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

from reader import GrainPipelineBuilder, RemovalWarning

WIDTH, HEADS, LAYERS, LEARNING_RATE = 64, 4, 2, 3e-3
LAYER = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}


def initial_state(vocab_size: int, length: int) -> dict:
    rng = np.random.default_rng(0)
    shapes = {"tokens": (vocab_size, WIDTH), "positions": (length, WIDTH)}
    shapes |= {f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in LAYER.items()}
    weights = {name: rng.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}
    return {
        "weights": weights,
        "mean": jax.tree.map(np.zeros_like, weights),
        "square": jax.tree.map(np.zeros_like, weights),
    }


def token_losses(weights: dict, batch: dict) -> jax.Array:
    """Returns the loss at each token, which is 0 where there is no target."""
    segments = batch["inputs_segmentation"]
    same_segment = (segments[:, :, None] == segments[:, None, :])[:, None]  # no attention across documents
    x = weights["tokens"][batch["inputs"]] + weights["positions"][batch["inputs_position"]]
    for layer in range(LAYERS):
        heads = (jax.nn.standardize(x) @ weights[f"qkv{layer}"]).reshape(*segments.shape, 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), mask=same_segment, is_causal=True)
        x += attended.reshape(x.shape) @ weights[f"out{layer}"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ weights[f"up{layer}"]) @ weights[f"down{layer}"]
    log_odds = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["tokens"].T)
    return -jnp.take_along_axis(log_odds, batch["targets"][..., None], -1)[..., 0] * (batch["targets_segmentation"] > 0)


@partial(jax.jit, static_argnames="sources")
def loss(weights: dict, batch: dict, sources: int) -> tuple[jax.Array, jax.Array]:
    """Returns the mean loss, and for each source its summed loss and its number of targets."""
    losses = token_losses(weights, batch)
    trained = batch["targets_segmentation"] > 0
    is_its_own = batch["source_ids"] == jnp.arange(sources)[:, None, None]
    by_source = jnp.stack([(is_its_own * each).sum(axis=(1, 2)) for each in (losses, trained)])
    return losses.sum() / jnp.maximum(1, trained.sum()), by_source


def by_name(names: list[str], by_source: np.ndarray) -> str:
    return ", ".join(
        f"{name} {total / count:.4f}" for name, total, count in zip(names, *by_source, strict=True) if count
    )


@partial(jax.jit, static_argnames="sources")
def train_step(state: dict, batch: dict, step: int, sources: int) -> tuple[dict, tuple[jax.Array, jax.Array]]:
    """One step of Adam."""
    value, gradients = jax.value_and_grad(loss, has_aux=True)(state["weights"], batch, sources)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state["square"], gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99 ** (step + 1)) / (1 - 0.9 ** (step + 1))
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), state["weights"], mean, square)
    return {"weights": weights, "mean": mean, "square": square}, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="A dataset, or a run file with a `batch`.")
    parser.add_argument("--steps", type=int, default=30, help="The step to stop at.")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--checkpoints", type=Path, help="A folder to resume from, and to save to at the end.")
    parser.add_argument("--skip", type=int, default=0, help="How many batches to pass over first.")
    parser.add_argument("--evaluate", action="store_true", help="At the end, give the loss on each source's holdout.")
    options = parser.parse_args()

    mesh = Mesh(np.array(jax.devices()), ("data",))
    if options.dataset.endswith(".yaml"):
        builder = GrainPipelineBuilder.from_file(options.dataset)
    else:
        builder = GrainPipelineBuilder(options.dataset).shuffle(seed=0).repeat(None).batch(options.batch_size)
    names = builder.source_names
    batches = iter(builder.shift().with_source_ids().to_mesh(mesh).build())
    state = initial_state(builder.layout.vocab_size, builder.layout.length)
    state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
    if saved := options.checkpoints and sorted(options.checkpoints.resolve().glob("step-*[0-9]")):
        warnings.simplefilter("ignore", RemovalWarning)  # which asks for the move below
        state = ocp.load_checkpointables(saved[-1], {"model": state, "reader": batches})["model"]
        batches.move_to_snapshot()  # takes up any removals and appends
    batches.skip(options.skip)

    waits, times = [], []
    for step in range(batches.step, options.steps):
        start = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - start)
        state, (value, by_source) = train_step(state, batch, step, len(names))
        print(f"step {step}: loss {value:.6f}")
        if len(names) > 1:
            print(f"  {by_name(names, np.asarray(by_source))}")
        times.append(time.perf_counter() - start)
    if len(times) > 1:
        print(f"After the first step, {sum(waits[1:]) / sum(times[1:]):.3%} of the time went on waiting for data.")
    if options.evaluate:
        held_out = builder.held_out().batch(options.batch_size, drop_remainder=False).shift().with_source_ids()
        sums = sum(np.asarray(loss(state["weights"], batch, len(names))[1]) for batch in held_out.to_mesh(mesh).build())
        print(f"held out: {by_name(names, sums)}")
    if options.checkpoints and times:
        path = options.checkpoints.resolve() / f"step-{batches.step:08d}"
        ocp.save_checkpointables(path, {"model": state, "reader": batches})


if __name__ == "__main__":
    main()
