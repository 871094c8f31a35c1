"""A machine keeps what transformers made of a tokenizer, for as long as nothing that decides it changes."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from beam_jobs.tokenizer import huggingface
from beam_jobs.tokenizer.huggingface import Fetcher


@pytest.fixture
def loads(monkeypatch, tokenizer):
    """The names that transformers has loaded. It finds the small tokenizer under the name `lab/model`."""
    names, load = [], huggingface._load

    def counted(name, *rest):
        names.append(name)
        return load(str(tokenizer) if name == "lab/model" else name, *rest)

    monkeypatch.setattr(huggingface, "_load", counted)
    return names


def test_a_folder_is_loaded_again_only_after_a_change(loads, tokenizer, tmp_path):
    folder = shutil.copytree(tokenizer, tmp_path / "tokenizer")
    first = Fetcher().fetch(str(folder), None, ())
    assert (Fetcher().fetch(str(folder), None, ()), len(loads)) == (first, 1)
    assert Fetcher().fetch(str(folder), None, ("<new>",)).new_tokens == ("<new>",)

    (folder / "additional_chat_templates").mkdir()
    for template in ("{{ 1 }}", "{{ 2 }}"):
        (folder / "additional_chat_templates/tool_use.jinja").write_text(template)
        assert template.encode() in Fetcher().fetch(str(folder), None, ()).files.values()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<|im_start|>"}))
    assert Fetcher().fetch(str(folder), None, ()).eos_id != first.eos_id


def test_the_hub_is_asked_at_every_launch(loads, monkeypatch):
    def metadata(url, token):
        if isinstance(answer, Exception):
            raise answer
        return SimpleNamespace(commit_hash=answer)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
    counts = []
    for answer in ("a", "a", "b", "b", PermissionError("gated"), PermissionError("gated")):  # noqa: B007
        Fetcher().fetch("lab/model", None, ())
        counts.append(len(loads))
    assert counts == [1, 1, 2, 2, 3, 4]


def test_a_damaged_entry_or_an_unusable_cache_changes_nothing(loads, tokenizer, cache_folder, monkeypatch):
    tokenizer = shutil.copytree(tokenizer, cache_folder / "copy")
    first = Fetcher().fetch(str(tokenizer), None, ())
    (entry,) = cache_folder.glob("tokenizers/*")
    for damage in (lambda old: old.replace(b"vocab", b"vocaB"), lambda old: old[:100]):
        entry.write_bytes(damage(entry.read_bytes()))
        assert Fetcher().fetch(str(tokenizer), None, ()) == first
    monkeypatch.setenv("TOKENMILL_CACHE_DIR", str(entry))
    assert (Fetcher().fetch(str(tokenizer), None, ()), len(loads)) == (first, 4)
