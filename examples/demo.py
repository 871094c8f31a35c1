"""Prepares Python's own library as a corpus, and reads batches of it onto a mesh of 8 CPU devices."""

import shutil
import subprocess
import sys
import sysconfig

import jax

from reader import GrainPipelineBuilder

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
OUTPUT = "out/demo"

library = sysconfig.get_path("stdlib")
shutil.rmtree(OUTPUT, ignore_errors=True)
inputs = [f"--input={library}/{pattern}" for pattern in ("*.py", "asyncio/*.py", "email/*.py", "logging/*.py")]
settings = ["--format=text", "--tokenizer=openai-community/gpt2", "--max-target-length=256", f"--output={OUTPUT}"]
subprocess.run([sys.executable, "-m", "tokenmill", "prepare", *inputs, *settings], check=True)

mesh = jax.make_mesh((4, 2), ("data", "fsdp"))
batches = iter(GrainPipelineBuilder(OUTPUT).shuffle(seed=0).repeat(None).batch(16).shift().to_mesh(mesh).build())
print()
for step in range(3):
    batch = next(batches)
    inputs, trained = batch["inputs"], int((batch["targets_segmentation"] > 0).sum())
    print(f"step {step}: {inputs.shape} over {len(inputs.devices())} devices, {trained} targets")
segment = batches.trace()[0]
print(f"\nThat batch starts at token {segment.offset} of {segment.file}:\n{segment.text[:300]}")
