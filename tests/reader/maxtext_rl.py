"""Starts MaxText's RL trainer through the adapter, as far as a CPU can go: its config, prompts, rewards and evaluation.

Its sampler needs vLLM on a TPU. So those modules are stand-ins, and the "model" adds the two numbers in each prompt.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import maxtext.integration.vllm

for name in ("maxtext_vllm_adapter", "maxtext_vllm_rollout"):
    sys.modules[f"{maxtext.integration.vllm.__name__}.{name}"] = mock.MagicMock()

from maxtext.configs import pyconfig, types  # noqa: E402
from maxtext.trainers.post_train.rl import train_rl, utils_rl  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

from reader import maxtext_adapter  # noqa: E402

their_loader = train_rl.prepare_datasets


def form_of(dataset):
    return {key: [type(value).__name__, value.dtype.kind, value.shape] for key, value in next(iter(dataset)).items()}


def rl_train(argv, kwargs):
    config = pyconfig.initialize_pydantic(argv, config_class=types.RLConfig)
    tokenizer = AutoTokenizer.from_pretrained(config.tokenizer_path)
    train, test = train_rl.prepare_datasets(config, tokenizer)

    def solved(prompt):
        total = sum(map(int, re.findall(r"\d+", prompt)))
        return f"{config.solution_start_token}{total}{config.solution_end_token}"

    found = {"our form": form_of(train), "train": []}
    for batch in train:
        completions = list(map(solved, batch["prompts"]))
        scores = utils_rl.check_numbers(completions=completions, tmvp_config=config, **batch)
        are_rewarded = [score == config.reward_exact_answer for score in scores]
        found["train"] += zip(batch["question"], batch["prompts"], are_rewarded, strict=True)
    cluster = mock.MagicMock()
    cluster.rollout.generate = lambda prompts, **_: SimpleNamespace(text=list(map(solved, prompts)))
    found["evaluated"] = [train_rl.evaluate(config, test, cluster)[0][:2] for _ in range(2)]
    records = train_rl.datasets.Dataset.from_json(config.hf_train_files, cache_dir=config.base_output_directory)
    with (
        mock.patch.object(train_rl, "get_dataset", return_value=records),
        mock.patch.object(utils_rl, "extract_hash_answer", str),
    ):
        found["their form"] = form_of(their_loader(config, tokenizer)[0])
    print("found:", json.dumps(found))


train_rl.rl_train = rl_train
if __name__ == "__main__":
    maxtext_adapter.main(sys.argv[1:])
