"""Prints the best rate, in tokens a second, that MaxText's Grain pipeline reaches at one batch size."""

import json
import sys
import time
from types import SimpleNamespace

from absl import flags
from maxtext.input_pipeline import grain_data_processing as processing

LENGTH = 2048


def batches(
    mode: str,
    files: str,
    tokenizer: str,
    threads: int = 0,
    workers: int = 0,
    epochs: int | None = None,
    batch: int = 256,
    truncates: bool = False,
):
    """`mode` is `ids` or `text`, for ArrayRecord of tf.Example, or `mmap`, for Megatron's files."""
    kind, eos = "mmap" if mode == "mmap" else "arrayrecord", 50256
    config = SimpleNamespace(
        grain_file_type=kind,
        max_target_length=LENGTH,
        global_batch_size_to_load=batch,
        tokenizer_path=tokenizer,
        tokenizer_type="huggingface",
        add_bos=False,
        add_eos=True,
        packing=True,
        grain_packing_type="first_fit",
        max_segments_per_seq=None,
        use_truncation=truncates,
        mmap_eod_id=eos,
        eod_id=eos,
        mmap_split_sentences=False,
        reset_attention_mask=True,
        eod_mask_loss=True,
        packing_max_segments_per_sample=25,
        hf_access_token=None,
        elastic_enabled=False,
        expansion_factor_real_data=-1,
        grain_ram_budget_mb=1024,
    )
    source = processing.get_datasets(
        *(files, kind, True, 0, 100, epochs, 0, 1, workers, threads, 500 if threads else 0, 1), dataset_config=config
    )
    column = "ids" if mode == "ids" else "text"
    return processing.pretrain_preprocessing_pipeline(source, config, [column], mode == "text", workers, 2)


def rate(*arguments, **settings) -> float:
    stream = iter(batches(*arguments, **settings))
    for _ in range(8):  # past start-up, and past what the workers prefetched during it
        next(stream)
    start, tokens = time.perf_counter(), 0
    while time.perf_counter() - start < 4:
        tokens += int((next(stream)["inputs_segmentation"] > 0).sum())
    seconds = time.perf_counter() - start
    stream.close()
    return tokens / seconds


if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    mode, files, tokenizer, size = sys.argv[1:]
    # Our chunks already fit a row, so truncating them loses nothing, and spares MaxText its slower way of cutting.
    settings = {"batch": int(size), "truncates": mode == "ids"}
    choices = ((0, 0), (1, 0), (0, 1), (0, 2))  # of threads and workers
    print(json.dumps(max(rate(mode, files, tokenizer, *each, **settings) for each in choices)))
