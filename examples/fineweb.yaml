# A FineWeb-style set: Parquet files with a `text` column. One document in a hundred is held out for evaluation.
input: hf:HuggingFaceFW/fineweb
dataset_config: sample-10BT
output: out/fineweb
tokenizer: openai-community/gpt2
max_target_length: 2048
holdout_fraction: 0.01
