"""Makes Tunix's DPO trainer take whole pairs, apply their loss masks, and leave out the rows that only fill a batch.

Tunix joins a prompt of one width to answers of another, and has one mask for attention and for the loss. So it is given
each sequence's first token as the prompt and all the rest as the answer, and the loss's mask is replaced afterwards.
The rows that only fill a batch count in no mean, so an evaluation is exact at any batch size.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp

_SIDES = ("chosen", "rejected")


def train_exactly(trainer: Any, length: int) -> None:
    """Changes a `DPOTrainer` that has not begun."""
    trainer._prepare_inputs = partial(_example, trainer, length)
    trainer.with_loss_fn(_over_real_pairs(trainer.loss_fn), has_aux=True)
    trainer._ref_model_exists = False  # `_example` asks the reference model, once it has the right mask
    if trainer.training_hooks:  # or MaxText would divide Tunix's mean by the number of batches
        trainer.training_hooks.eval_loss_is_preaveraged = lambda: True


def _example(trainer: Any, length: int, batch: dict[str, jax.Array]) -> Any:
    arrays, answers, with_prompts = _joined(batch, length)
    example = type(trainer)._prepare_inputs(trainer, arrays).replace(completion_mask=answers, full_mask=with_prompts)
    if trainer.ref_model is None:
        return example
    inputs = example.input_ids, example.positions, example.attention_mask, example.logits_to_keep, answers
    chosen, rejected, _ = sys.modules[type(example).__module__].compute_logps(trainer.ref_model, *inputs)
    return example.replace(ref_chosen_logps=chosen, ref_rejected_logps=rejected)


@partial(jax.jit, static_argnames="length")
def _joined(batch: dict[str, jax.Array], length: int) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """Returns Tunix's arrays, the mask of the trained tokens, and that with the prompts, which ORPO trains too."""
    prompt_ids, prompt_mask = batch["prompt_ids"], batch["prompt_mask"]
    places = (prompt_mask == 0).sum(axis=1, keepdims=True) + jnp.arange(length)

    def from_the_first_token(prompt: jax.Array, answer: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jnp.hstack([prompt, answer]), places, axis=1, mode="fill", fill_value=0)

    arrays: dict[str, jax.Array] = {}
    answers, with_prompts = [], []
    for side in _SIDES:
        for kind, prompt in (("ids", prompt_ids), ("mask", prompt_mask)):
            joined = from_the_first_token(prompt, batch[f"{side}_{kind}"])
            arrays |= {f"prompt_{kind}": joined[:, :1], f"{side}_{kind}": joined[:, 1:]}
        trained = batch.get(f"{side}_loss_mask", batch[f"{side}_mask"])
        answers.append(from_the_first_token(jnp.zeros_like(prompt_mask), trained)[:, 1:])
        with_prompts.append(from_the_first_token(prompt_mask, trained))
    return arrays, jnp.vstack(answers), jnp.vstack(with_prompts)


def _over_real_pairs(their_loss: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(their_loss)  # Flax places the arguments by its signature
    def loss(*arguments: Any, **named: Any) -> Any:
        given = inspect.signature(their_loss).bind(*arguments, **named).arguments
        weight = given["lambda_orpo"] if given["algorithm"] == "orpo" else 1
        return _without_empty_pairs(their_loss(**given), given["train_example"].completion_mask, weight)

    return loss


def _without_empty_pairs(output: Any, sequences: jax.Array, weight_of_preference: float) -> Any:
    """Takes them out of each mean. Such a pair has no gradient, and the values of a tie."""
    empty = (sequences.sum(axis=1) == 0).sum() / len(_SIDES)

    def without_them(metric: Any, value_of_a_tie: float) -> Any:
        total, count = metric.unreduced_sum - empty * value_of_a_tie, metric.denominator - empty
        return replace(metric, unreduced_sum=total, denominator=count)

    ties = {"or_loss": math.log(2), "odds_ratio": 1.0}
    return replace(
        output,
        primary_loss=without_them(output.primary_loss, math.log(2) * weight_of_preference),
        aux_metrics={name: without_them(metric, ties.get(name, 0)) for name, metric in output.aux_metrics.items()},
    )
