# MLPerf's validation split is tokenized already, a sequence a record. The tokenizer must be the one that made it.
# Read it with .batch(size, drop_remainder=False).pad_forever(), so that every host takes the same steps.
input: c4/en/3.0.4/*validation_tokenized_5662seqs.tfrecord-*
columns: ids
output: out/c4-mlperf/validation
tokenizer: openai-community/gpt2
max_target_length: 2048
packing: none
