import pytest
import transformers

from tests.fixtures import TEMPLATES, small_tokenizer


@pytest.fixture(scope="session")
def qwen_like(tmp_path_factory):
    """Has Qwen3's template and markers, and gpt-oss's markers, but loads at once."""
    specials = [f"<|{name}|>" for name in "im_start im_end start end message channel call return".split()]  # noqa: SIM905
    added = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
    template = (TEMPLATES / "qwen3.jinja").read_text()
    return small_tokenizer(tmp_path_factory.mktemp("qwen"), specials, added, template, eos_token="<|im_end|>")


@pytest.fixture(scope="session")
def qwen(qwen_like):
    """The same, as transformers loads it."""
    return transformers.AutoTokenizer.from_pretrained(qwen_like)
