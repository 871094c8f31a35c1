"""Image SFT against the real MaxText, with tiny models of its two families."""

import shutil

import datasets
import pytest
import transformers

from tests.fixtures import TOKENIZERS, needs_assets
from tests.photos import photo
from tests.reader.test_maxtext import PYTHON, TINY, Run, found_in, in_maxtext, targets_of_batches

pytestmark = [
    pytest.mark.maxtext,
    needs_assets,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-maxtext` installs MaxText"),
]
VISION = (
    "override_model_config=true use_multimodal=true use_sft=true packing=false sft_train_on_completion_only=true "
    "per_device_batch_size=1 enable_data_shuffling=false dtype=float32 scan_layers=false sharding_tolerance=1 "
    "hidden_size_for_vit=16 intermediate_size_for_vit=16 num_attention_heads_for_vit=1 num_hidden_layers_for_vit=1 "
    "image_placeholder=<|image|> grain_worker_count=0 enable_checkpointing=false"
)
MODELS = {
    "gemma3-4b": (600, "vocab_size=262144"),
    "qwen3-vl-2b": (
        1280,
        "vocab_size=151936 out_hidden_size_for_vit=32 deepstack_visual_indexes_for_vit=[0] mrope_section=[4,2,2]",
    ),
}


@pytest.fixture(params=MODELS)
def case(request, mill, tmp_path):
    """Returns the examples, a function that prepares them, and one that gives MaxText's arguments."""
    name, tokenizer = request.param, TOKENIZERS / "qwen3-tokenizer"
    length, own = MODELS[name]
    if name.startswith("gemma"):
        shutil.copy(TOKENIZERS / "tokenizer.gemma3", tmp_path / "tokenizer.model")
        tokenizer = tmp_path / "tokenizer"
        transformers.GemmaTokenizer.from_pretrained(tmp_path).save_pretrained(tokenizer)
    sizes, queries = (
        [(640, 480), (300, 1000)] * 2,
        ["What is it?", "Look at this old mill:\n<|image|>\nWhere is it?"] * 2,
    )
    images = [{"bytes": photo(number, size), "path": None} for number, size in enumerate(sizes)]
    table = datasets.Dataset.from_dict({"query": queries, "label": ["A mill.", "By the river."] * 2, "image": images})
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "examples.parquet")

    def prepared(**others):
        settings = {"task": "sft", "columns": "query,label", "image_policy": f"maxtext:{name}", "packing": "first_fit"}
        return mill(tmp_path / "examples.parquet", tokenizer=tokenizer, max_target_length=length, **settings | others)

    def arguments(dataset, more=""):
        data = f"model_name={name} max_target_length={length} grain_train_files={dataset} tokenizer_path={tokenizer}"
        line = f"{TINY} {VISION} {own} {data} base_output_directory={tmp_path} run_name=run {more}"
        return [f"{key}={value}" for key, value in dict(each.split("=", 1) for each in line.split()).items()]

    return tmp_path / "examples.parquet", prepared, arguments


def test_the_arrays_are_maxtexts_own_and_a_packed_row_gives_its_examples_logits(case):
    examples, prepared, arguments = case
    unpacked = prepared(packing="none", max_images_per_row=None if "gemma" in str(arguments("")) else 1)
    script = "-m", "tests.reader.maxtext_images", examples, unpacked
    found = found_in(in_maxtext(*script, *arguments(prepared(), "per_device_batch_size=2"), devices=1))
    assert found.pop("error") < 1e-3
    assert found == {
        "keys": [],
        "differ": [],
        "packed": 2,
        "first_moved": 0,
        "moved_by_the_second_image": [False, True],
    }


def test_its_trainer_trains_on_packed_rows(case):
    _, prepared, arguments = case
    dataset = prepared()
    run = Run(in_maxtext("-m", "reader.maxtext_adapter", "sft_native", *arguments(dataset, "steps=2"), devices=1))
    losses, targets = zip(*run.steps.values(), strict=True)
    assert list(targets) == targets_of_batches(dataset, 1, 2)
    assert all(0 < loss < 100 for loss in losses)
