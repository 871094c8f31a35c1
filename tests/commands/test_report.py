import os
import shutil
import subprocess

import pytest

from tests.fixtures import chat, documents, summary, write_jsonl

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</pre><img src=x onerror=\"document.title='owned'\"><script>document.title='owned'</script>"


def rendered(file):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={file.parent / 'profile'}",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    return subprocess.run([BROWSER, *flags, file.as_uri()], capture_output=True, text=True, timeout=90).stdout


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_shows_the_figures_and_users_text_stays_text(mill, tmp_path, cli):
    source = write_jsonl(tmp_path / "<img src=x>.jsonl", [chat(HOSTILE, HOSTILE), chat("a"), {"messages": 7}])
    dataset = mill(source, task="sft", max_target_length=256, max_bad_records=1)
    assert cli("report", dataset, "--output", tmp_path / "report.html")[0] == 0
    page = rendered(tmp_path / "report.html")
    assert "<img" not in page
    assert "<script" not in page
    assert "<mark>&lt;/pre&gt;&lt;img src=x" in page
    assert "&lt;img src=x&gt;.jsonl" in page
    assert f"<b>{summary(dataset)['tokens']}</b>tokens" in page
    assert "there is no answer to train" in page
    assert "a column is not a list of messages" in page


def test_the_report_says_what_truncation_would_have_lost(mill, tmp_path, cli):
    dataset = mill([{"ids": [1] * size} for size in (10, 64, 65, 161)], columns="ids")
    cli("report", dataset, "--output", tmp_path / "report.html")
    page = " ".join((tmp_path / "report.html").read_text().split())
    assert "2 are longer than 64, and truncation would have lost the 98 tokens past it, 32.67% of all" in page


def test_trained_text_is_marked_only_beside_text_that_is_not(mill, web, tmp_path, cli):
    def samples(dataset):
        cli("report", dataset, "--output", tmp_path / "report.html")
        return (tmp_path / "report.html").read_text().partition("<h3>Row ")[2]

    assert "<mark>" not in samples(web) and "tokens, all trained" in samples(web)
    assert "<mark>b\\u27e7&lt;|im_end|&gt;</mark>" in samples(mill([chat("a", "b⟧")], task="sft"))


def test_what_usually_ruins_a_run_gets_a_warning(mill, oracle, web):
    def warning(source, **settings):
        return " ".join(summary(mill(source, **settings))["warnings"])

    bos, eos = oracle.bos_token_id, oracle.eos_token_id
    assert summary(web)["warnings"] == []
    assert "end with no EOS" in warning(documents(5), add_eos=False)
    assert "two BOS" in warning([{"ids": [bos, bos, 5, eos]}], columns="ids")
    assert "unknown token" in warning(["水車 の 音"], tokenizer="google-t5/t5-small")
    assert "Few tokens are trained" in warning([chat("the mill " * 20, "a")], task="sft", max_target_length=128)
