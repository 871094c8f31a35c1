"""Runs MaxText's trainers on tokenmill datasets.

    python -m reader.maxtext_adapter [TRAINER] [--window N|none] [--lanes N] MAXTEXT_ARGUMENTS...

`grain_train_files` and `grain_eval_files` name the datasets, and `dataset_type=grain` makes MaxText save the reader's
state with the model. MaxText's trainers are programs, and cannot be subclassed: `maxtext/hooks.py` wraps the few
functions in which a trainer's step is known, or its errors are swallowed.
"""

import argparse
import importlib
import runpy
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax.sharding import Mesh

from reader.maxtext import hooks, refusals, rl
from reader.maxtext.datasets import Datasets, WindowOption
from reader.maxtext.iterators import EvaluationIterator, MaxTextIterator, TrainingIterator
from shard_format import UsageError

TRAINERS = {
    "pretrain": "maxtext.trainers.pre_train.train",
    "sft": "maxtext.trainers.post_train.sft.train_sft",
    "sft_native": "maxtext.trainers.post_train.sft.train_sft_native",
    "dpo": "maxtext.trainers.post_train.dpo.train_dpo",
    "distill": "maxtext.trainers.post_train.distillation.train_distill",
    "teacher_logits": "maxtext.trainers.post_train.distillation.save_top_k_teacher_logits",
    "rl": "maxtext.trainers.post_train.rl.train_rl",
}


def create_data_iterator(
    config: Any,
    mesh: Mesh,
    *,
    window: WindowOption = "auto",
    lanes: int | None = None,
    allow_rebuilt: Sequence[str] = (),
    newest_snapshots: bool = False,
) -> tuple[MaxTextIterator, MaxTextIterator | None]:
    """Returns the training iterator, and the evaluation's if there is one, as MaxText's function of this name does.

    Args:
        config: MaxText's.
        mesh: The trainer's.
        window: The shuffle's, for a new run; `None` is a full shuffle. By default only a large dataset in a bucket
            gets a window, and lanes with it.
        lanes: The shuffle's, for a new run. The default is two for each host, or more on a few hosts, up to 16 in
            all. It is lower if a host would read more than 8 GiB of shards at once. Under a single controller, every
            four devices count as a host. If `window` is given, the default is none, or the run file's.
        allow_rebuilt: The sources of a mixture that were prepared again, and start from their first row.
        newest_snapshots: Moves a restored run on to those, so that it takes up removals and appends.
    """
    if config.dataset_type != "grain":
        raise UsageError("Set dataset_type=grain: MaxText saves an iterator's state only for that type.")
    refusals.refuse_unsupported(config)
    datasets = Datasets(config.grain_train_files, config, mesh, allow_rebuilt)
    is_distillation = getattr(config, "teacher_config", None) is not None
    shuffle = datasets.shuffle_for(window, lanes)
    training = TrainingIterator(
        datasets.for_training,
        shuffle,
        is_a_default=window == "auto" and lanes is None,
        saved_for_each_host=is_distillation,
        takes_newest=newest_snapshots,
    )
    if training.has_chosen_its_order:
        flags = " ".join(f"--{name} {value}" for name, value in shuffle._asdict().items() if value)
        print(f"tokenmill: a new run is shuffled with {flags}. A restored run keeps its own order.", flush=True)
    hooks.attach(training, config)
    if config.eval_interval <= 0:
        return training, None
    held_out = Datasets(config.grain_eval_files, config, mesh).for_evaluation()
    return training, EvaluationIterator(held_out, config.eval_steps if config.eval_steps > 0 else None)


def install(
    *,
    window: WindowOption = "auto",
    lanes: int | None = None,
    allow_rebuilt: Sequence[str] = (),
    newest_snapshots: bool = False,
) -> None:
    """Makes MaxText's trainers read through tokenmill, even those that are imported already.

    It takes the keyword arguments of `create_data_iterator`.
    """
    interface: Any = importlib.import_module("maxtext.input_pipeline.input_pipeline_interface")
    theirs = interface.create_data_iterator
    ours = partial(
        create_data_iterator, window=window, lanes=lanes, allow_rebuilt=allow_rebuilt, newest_snapshots=newest_snapshots
    )
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("create_data_iterator") is theirs:
            vars(module)["create_data_iterator"] = ours


def main(arguments: Sequence[str]) -> None:
    """Starts the trainer that the first argument names, or else the pretraining one."""
    parser = argparse.ArgumentParser(
        prog="python -m reader.maxtext_adapter",
        usage=f"%(prog)s [{'|'.join(TRAINERS)}] [--window N|none] [--lanes N] ...",
        allow_abbrev=False,
    )
    parser.add_argument("--window", type=_window, default="auto", help="The shards that a new run shuffles together.")
    parser.add_argument("--lanes", type=int, metavar="N", help="The most hosts that each download only their share.")
    help_text = "A source of the mixture that was prepared again, and starts from its first row. May be repeated."
    parser.add_argument("--allow-rebuilt", action="append", default=[], metavar="PATH", help=help_text)
    help_text = "On resuming, move to each dataset's newest snapshot, as after a removal or an append."
    parser.add_argument("--newest-snapshots", action="store_true", help=help_text)
    options, rest = parser.parse_known_args(arguments)
    trainer = rest.pop(0) if rest and rest[0] in TRAINERS else "pretrain"
    sys.argv[1:] = rest
    if trainer == "rl":
        if options != parser.parse_args([]):
            parser.error("The `rl` trainer keeps the order and the snapshots that it began with. Remove the flags.")
        _run_rl()
        return
    install(
        window=options.window,
        lanes=options.lanes,
        allow_rebuilt=options.allow_rebuilt,
        newest_snapshots=options.newest_snapshots,
    )
    runpy.run_module(TRAINERS[trainer], run_name="__main__", alter_sys=True)


def _run_rl() -> None:
    """That trainer loads its prompts with a function of its own module, which running the module would define anew."""
    trainer: Any = importlib.import_module(TRAINERS["rl"])
    trainer.prepare_datasets = rl.prepare_datasets
    sys.argv[0] = trainer.__file__  # MaxText picks its default config by this
    trainer.app.run(trainer.main)


def _window(text: str) -> WindowOption:
    if text == "none":
        return None
    return "auto" if text == "auto" else int(text)


if __name__ == "__main__":
    main(sys.argv[1:])
