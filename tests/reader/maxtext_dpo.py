"""Runs MaxText's DPO trainer through the adapter, and then works out its last evaluation by hand, a pair at a time."""

import json
import sys

import jax
import numpy as np
from maxtext.trainers.post_train.dpo import hooks

from reader import GrainPipelineBuilder, maxtext_adapter


def log_probs(model, prompt, answer):
    """Of each token but the first. The mesh takes two rows of the whole length."""
    ids = np.concatenate([prompt.tokens, answer.tokens]).astype(np.int32)
    padded, positions = np.zeros((2, 64), np.int32), np.tile(np.arange(64, dtype=np.int32), (2, 1))
    padded[:, : len(ids)] = ids
    logits, _ = model(padded, positions, None, None, decoder_segment_ids=np.ones_like(padded))
    return np.asarray(jax.nn.log_softmax(logits), np.float64)[0, range(len(ids) - 1), ids[1:]]


def by_hand(trainer, prompt, answers):
    def total(model, answer):
        return log_probs(model, prompt, answer)[-answer.length :][answer.trained > 0].sum()

    settings = trainer.dpo_config
    if trainer.ref_model is not None:
        chosen, rejected = (total(trainer.model, each) - total(trainer.ref_model, each) for each in answers)
        margin = settings.beta * (chosen - rejected)
        return {"loss": np.logaddexp(0, -margin), "rewards/margin": margin, "rewards/accuracy": float(margin > 0)}
    chosen, rejected = (total(trainer.model, each) / each.trained.sum() for each in answers)
    log_odds = chosen - rejected - np.log1p(-np.exp(chosen)) + np.log1p(-np.exp(rejected))
    is_target = np.concatenate([np.ones(prompt.length - 1), answers[0].trained]) > 0
    likelihood = log_probs(trainer.model, prompt, answers[0])[is_target].mean()
    preference = np.logaddexp(0, -log_odds)
    return {
        "loss": settings.lambda_orpo * preference - likelihood,
        "or_loss": preference,
        "odds_ratio": np.exp(log_odds),
    }


def on_train_end(self, trainer):
    found = GrainPipelineBuilder(self.config.grain_eval_files).batch(99, drop_remainder=False).trace(0)
    pairs = [by_hand(trainer, found[at], found[at + 1 : at + 3]) for at in range(0, len(found), 3)]
    means = {name: float(np.mean([pair[name] for pair in pairs])) for name in pairs[0]}
    history = trainer.metrics_logger.get_metric_history
    logged = {name: float(history(trainer.metrics_prefix, name, "eval")[-1]) for name in means}
    print("found:", json.dumps({"by hand": means, "logged": logged}))


hooks.DPOTrainingHooks.on_train_end = on_train_end
if __name__ == "__main__":
    maxtext_adapter.main(sys.argv[1:])
