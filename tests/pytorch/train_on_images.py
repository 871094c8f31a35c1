"""One of two ranks under DistributedDataParallel. In some steps, only one of them has an image."""

import sys

import torch
import transformers

from reader import GrainPipelineBuilder

model_folder, dataset = sys.argv[1:]
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(
    transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
)
for batch in GrainPipelineBuilder(dataset).batch(2).shift().to_torch().build():
    model(**batch).loss.backward()
print(sum(weights.grad.abs().sum().item() for weights in model.module.model.visual.parameters()))
torch.distributed.destroy_process_group()
