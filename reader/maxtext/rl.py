"""Prompts for MaxText's RL trainer, which takes strings and tokenizes them itself.

A batch has `prompts`, `question`, `answer` as a JSON list, and the other kept columns. A run has as many steps as with
MaxText's own loader, but sees new prompts before it repeats any.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from reader.batches.assembly import PROMPTS
from reader.builder import GrainPipelineBuilder
from reader.iterator import BatchIterator
from reader.maxtext.datasets import DataFiles
from reader.maxtext.refusals import refuse_unsupported
from reader.maxtext.resuming import RunHistory
from reader.ordering.state import parse_state, purged_since
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.io import storage
from shard_format.rows.payloads.kept_values import ANSWER, QUESTION

_DEFAULT_SEED = 42  # of rl.yml
_PROMPTS_COMPARED = 8


@dataclass(frozen=True)
class Prompts:
    """Gives the same batches on each pass, as evaluation needs. Tunix resumes by passing over the first ones."""

    builder: GrainPipelineBuilder
    size: int
    steps: int
    first_prompt: int = 0
    is_unrendered: bool = False  # an agentic rollout applies the chat template itself
    state: dict[str, Any] | None = None  # the reader's at the run's first step, which names its snapshots

    def __iter__(self) -> Iterator[dict[str, Array]]:
        # Purged prompts shorten the run's past. As many come twice here, so that resuming passes over no new one.
        repeated = islice(self._examples(), self._purged())
        examples = islice(chain(repeated, self._examples()), self.first_prompt, None)
        for _ in range(self.steps):
            batch = list(islice(examples, self.size))
            if len(batch) < self.size:
                return
            yield {key: np.array([example[key] for example in batch]) for key in batch[0]}

    def _purged(self) -> int:
        """Counts the prompts that have been purged since the run began, once for each of its epochs."""
        if self.state is None:
            return 0
        cursors, count = parse_state(self.state)[0].phases[0].cursors, 0
        for path, epochs in self.builder.batch(self.size).epochs_in(self.steps).items():
            source = Source.open(path)
            if cursor := cursors.get(source.id):
                count += math.ceil(epochs) * purged_since(source.at(cursor.snapshot), cursor)
        return count

    def _examples(self) -> Iterator[dict[str, Any]]:
        """A row whose prompt was removed is passed over."""
        columns = self.builder.layout.kept_columns
        batches = _reader(self.builder, self.size)
        if self.state:
            batches.set_state(self.state)
        for batch in batches:
            for row in np.flatnonzero(batch["prompt_mask"].any(axis=1)).tolist():
                example = {column.name: _as_given(batch[column.name][row]) for column in columns}
                accepted = batch[ANSWER][row] if isinstance(batch[ANSWER][row], list) else [batch[ANSWER][row]]
                example[ANSWER] = json.dumps([str(each) for each in accepted if each is not None])
                yield example | {PROMPTS: batch[QUESTION if self.is_unrendered else PROMPTS][row]}


def prepare_datasets(config: Any, tokenizer: Any) -> tuple[Prompts, Prompts | None]:
    """Returns the training and the test prompts, as MaxText's function of this name does."""
    if not config.grain_train_files or (config.num_test_batches > 0 and not config.grain_eval_files):
        raise UsageError("Set grain_train_files to the prompts, and also grain_eval_files unless num_test_batches=0.")
    refuse_unsupported(config)
    files = DataFiles(config.grain_train_files)
    if files.builder.layout.images:
        raise UsageError("MaxText's RL trainer gives the model no images. Prepare prompts that have none.")
    files.builder = _checked(files.builder, config, tokenizer)
    if files.run and config.data_shuffle_seed not in (_DEFAULT_SEED, files.run.seed):
        raise UsageError("The run file has its own `seed`. Leave data_shuffle_seed out.")
    builder = files.in_order(config.data_shuffle_seed, files.own_shuffle, config.num_epoch)
    state = _first_state(_reader(builder, config.batch_size).get_state(), config)
    prompts = int(config.num_batches * config.batch_size * config.train_fraction) * config.num_epoch
    is_agentic = getattr(config.rl, "use_agentic_rollout", False)
    training = Prompts(builder, config.batch_size, prompts // config.batch_size, is_unrendered=is_agentic, state=state)
    if config.num_test_batches <= 0:
        return training, None

    builder = _checked(DataFiles(config.grain_eval_files).to_evaluate(), config, tokenizer)
    size = config.eval_batch_size if config.eval_batch_size > 0 else config.batch_size
    first = config.test_batch_start_index  # despite its name, MaxText counts prompts with it
    return training, Prompts(builder, size, (config.num_test_batches * size - first) // size, first)


def _reader(builder: GrainPipelineBuilder, size: int) -> BatchIterator:
    return iter(builder.batch(size, drop_remainder=False).build())


def _first_state(present: dict[str, Any], config: Any) -> dict[str, Any]:
    """Returns the state with which the run began, if it has a checkpoint. Otherwise it begins with the present one."""
    if not (getattr(config, "enable_checkpointing", False) and config.checkpoint_dir):
        return present
    folder = storage.locate(config.checkpoint_dir)
    history = RunHistory.read(folder)
    if history is None or not any(name.rpartition("/")[2].isdigit() for name in storage.glob(f"{folder}/actor/*")):
        RunHistory(present).write(folder)
        return present
    first_size = parse_state(history.state)[0].phases[0].batch_size
    if first_size != config.batch_size:
        raise UsageError(
            f"The run in {folder} began with batch_size={first_size}. It resumes by counting batches, so another "
            f"size would repeat or skip prompts. Set batch_size={first_size}."
        )
    return history.state


def _checked(builder: GrainPipelineBuilder, config: Any, tokenizer: Any) -> GrainPipelineBuilder:
    """Returns a builder of text, if the prompts suit the trainer."""
    name, layout = builder.source_names[0], builder.layout
    builder = builder.for_sampling(with_text=True)
    if not {QUESTION, ANSWER} <= {column.name for column in layout.kept_columns if not column.is_number}:
        raise UsageError(f"{name} has no questions and answers as text. Prepare it with --keep-answers.")
    if (layout.prompt_length or 0) > config.max_prefill_predict_length:
        raise UsageError(
            f"{name} has prompts of up to {layout.prompt_length} tokens, but max_prefill_predict_length is "
            f"{config.max_prefill_predict_length}. Raise that, or prepare it with a lower --max-prompt-length."
        )
    first = next(_reader(builder, _PROMPTS_COMPARED))
    for text, ids, mask in zip(first[PROMPTS], first["prompt_ids"], first["prompt_mask"], strict=True):
        if mask.any() and not _agrees(text, ids[mask > 0].tolist(), tokenizer):
            raise UsageError(
                f"{name} was prepared with another tokenizer than the model's, so its prompts may be in another "
                "model's chat format. Prepare it again, with MaxText's tokenizer_path as --tokenizer."
            )
    return builder


def _agrees(text: str, ids: list[int], tokenizer: Any) -> bool:
    """Even the right tokenizer may give other ids, with a space after a special token. Then decoding tells."""
    if tokenizer.encode(text, add_special_tokens=False) == ids:
        return True
    decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False) if max(ids) < len(tokenizer) else ""
    return "".join(decoded.split()) == "".join(text.split())


def _as_given(value: Any) -> Any:
    """Reward functions get numbers at float32's precision, strings as they are, and anything else as JSON."""
    if isinstance(value, np.ndarray):
        return value.item()
    return value if isinstance(value, str) else json.dumps(value)
