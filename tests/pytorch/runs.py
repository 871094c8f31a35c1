"""One run of each of the reader's trainers, as a user writes it. As a program, it is killed in its fifth step."""

import os
import signal
import sys
from pathlib import Path

import transformers
import trl

from reader import GrainPipelineBuilder
from reader.pytorch import trainers

CONFIGS = {"Trainer": transformers.TrainingArguments, "SFTTrainer": trl.SFTConfig, "DPOTrainer": trl.DPOConfig}
RATE, WARM_UP, KILLED_AT = 3e-3, 2, 5


def mixture(kind, made, output):
    """Two sources, whose weights and batch size change on the way."""
    form = "pairs" if kind == "DPOTrainer" else "chats"
    Path(output).mkdir(exist_ok=True)
    run = Path(output, f"run-{os.getpid()}.yaml")
    run.write_text(
        f"sources: {{a: {{path: {made}/short-{form}, weight: 2}}, b: {{path: {made}/long-{form}}}}}\n"
        f"seed: 1\nepochs: {1 if form == 'pairs' else 3}\nbatch: {{0: 4, 6: 8}}\nstages: {{2: {{a: 1, b: 2}}}}"
    )
    return GrainPipelineBuilder.from_file(run)


def trainer_of(kind, model, output, data, held_out=None, callbacks=None, **settings):
    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    defaults |= {"learning_rate": RATE, "warmup_steps": WARM_UP, "save_strategy": "no", "gradient_checkpointing": False}
    if isinstance(model, str | Path):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    arguments = CONFIGS[kind](str(output), **defaults | settings)
    return getattr(trainers, kind)(
        model, args=arguments, train_dataset=data, eval_dataset=held_out, callbacks=callbacks
    )


def whole_run(kind, made, output, accumulation, evaluated_at_once, callbacks=None):
    data = mixture(kind, made, output)
    held_out = data.held_out().batch(evaluated_at_once, drop_remainder=False).to_torch().build()
    dataset = data.to_torch(padding_free=kind == "SFTTrainer").build()
    settings = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    return trainer_of(
        kind,
        f"{made}/model",
        output,
        dataset,
        held_out,
        callbacks,
        gradient_accumulation_steps=accumulation,
        **settings,
    )


class Kill(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    whole_run(*sys.argv[1:], accumulation=2, evaluated_at_once=7, callbacks=[Kill()]).train()
