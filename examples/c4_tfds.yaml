# C4 from a prepared TFDS dataset. Give --data-dir, or a dataset's own folder as --input.
input: tfds:c4/en:3.0.1
split: train
output: out/c4
tokenizer: openai-community/gpt2
max_target_length: 2048
