"""Fine-tunes a model on a dataset: python examples/finetune.py out/chats HuggingFaceTB/SmolLM2-135M-Instruct out/model

Start it with `torchrun` for several processes. Run again, it resumes from its last checkpoint, with any number of them.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from reader import GrainPipelineBuilder
from reader.pytorch.trainers import Trainer

dataset, model, output = sys.argv[1:]
data = GrainPipelineBuilder(dataset).shuffle(seed=0).batch(4)
arguments = TrainingArguments(output, num_train_epochs=1, logging_steps=1, use_cpu=not torch.cuda.is_available())
trainer = Trainer(AutoModelForCausalLM.from_pretrained(model, dtype="float32"), arguments, train_dataset=data)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
