# C4 in MLPerf's manner: concatenate, then split. MLPerf has its own SentencePiece model: give it as --tokenizer.
# Read it with .merge_segments(), so that attention and targets cross documents.
input: tfds:c4/en:3.0.4
split: train
output: out/c4-mlperf/train
tokenizer: openai-community/gpt2
max_target_length: 2048
packing: concat
