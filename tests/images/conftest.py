import functools
import json
from pathlib import Path

import pytest
import transformers

from tests.fixtures import segments, small_tokenizer
from tests.photos import write_photos

PROCESSOR = {"patch_size": 8, "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A folder like Qwen3-VL's, in which an image has at most 16 features."""
    specials = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
    folder = small_tokenizer(tmp_path_factory.mktemp("model"), specials, template=TEMPLATE)
    names = {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | names))
    return folder


@pytest.fixture(scope="session")
def image_processor():
    return transformers.Qwen2VLImageProcessorPil(**PROCESSOR)


@pytest.fixture
def vision(mill, model):
    return functools.partial(mill, tokenizer=model, task="sft", max_target_length=256)


@pytest.fixture
def raw(tmp_path):
    """A folder with `0.png` to `11.png`."""
    write_photos(tmp_path / "raw", 12)
    return tmp_path / "raw"


def asked(question, *images, answer="flour", **columns):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": list(images), **columns}


def contents(dataset):
    """Each segment's tokens, mask and images."""
    return [(each.tokens.tolist(), each.trained.tolist(), each.images) for each in segments(dataset)]


def stored_bytes(dataset):
    return b"".join(path.read_bytes() for path in Path(dataset).rglob("*") if path.is_file())
