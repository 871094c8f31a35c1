"""The figures of a dataset, and the warnings that they call for."""

from typing import Any

from shard_format.manifest import HOLDOUT, Manifest

_LARGE_SHARE = 0.05
# Notes that are worth a warning even once, by how they start.
_ALWAYS_WARNED = ("the template left out", "blocks that the reference redid")


def figures(manifest: Manifest) -> dict[str, Any]:
    tally, layout = manifest.tally, manifest.layout
    dropped, rejected = manifest.group("dropped"), manifest.group("rejected")
    counts = ("rows", "segments", "tokens", "tokens_trained", "tokens_cut", "records_read", "records_kept")
    return {
        "id": manifest.id,
        "snapshot": manifest.snapshot,
        "format_version": manifest.format_version,
        "fingerprint": manifest.fingerprint,
        "task": layout.task,
        "max_target_length": layout.length,
        **{name: tally.get(name, 0) for name in counts},
        "records_dropped": sum(dropped.values()),
        "records_rejected": sum(rejected.values()),
        "fill": manifest.tokens / max(1, manifest.rows * layout.capacity),
        "shards": manifest.shards,
        "bytes": manifest.bytes,
        "seconds": manifest.seconds,
        "dropped": dropped,
        "rejected": rejected,
        "noted": manifest.group("noted"),
        "engines": manifest.group("engine"),
        "rejects_files": manifest.rejects,
        "warnings": warnings(manifest),
        "recipe": manifest.recipe,
    }


def warnings(manifest: Manifest) -> list[str]:
    tally, task = manifest.tally, manifest.layout.task
    read, tokens = max(1, tally.get("records_read", 0)), max(1, manifest.tokens)
    found = []
    for group, verb in (("dropped", "were dropped"), ("rejected", "were rejected"), ("noted", "")):
        for what, count in manifest.group(group).items():
            if what.startswith(_ALWAYS_WARNED) or (count / read > _LARGE_SHARE and what != "held out"):
                counted = f"{count:,} of {read:,} records {verb}".strip()
                found.append(f"{count:,} {what}." if what.startswith("blocks") else f"{counted}: {what}.")
    if (cut := tally.get("tokens_cut", 0)) > _LARGE_SHARE * (cut + tokens):
        found.append(f"{cut / (cut + tokens):.0%} of the tokens were cut. A longer row would keep more.")
    if (count := tally.get("examples_without_eos", 0)) > read / 2:
        found.append(f"{count:,} examples end with no EOS, so the model may not learn to stop.")
    if count := tally.get("examples_with_two_bos", 0):
        found.append(f"{count:,} examples start with two BOS tokens.")
    if (share := tally.get("tokens_unknown", 0) / tokens) > 0.01:
        found.append(f"{share:.1%} of the tokens are the unknown token: the tokenizer may not fit this text.")
    if task != "prompts" and manifest.rows and (share := tally.get("tokens_trained", 0) / tokens) < 0.1:
        found.append(f"Few tokens are trained: only {share:.1%}. Check the masks with `tokenmill inspect --row`.")
    return found


def summary_text(root: str, manifest: Manifest) -> str:
    f = figures(manifest)
    seconds = max(f["seconds"], 0.01)
    lines = [
        ("dataset", f"{root} ({f['task']}, snapshot {f['snapshot']})"),
        ("records", ", ".join(f"{f[f'records_{n}']:,} {n}" for n in ("read", "kept", "dropped", "rejected"))),
        *((group, f"{n:,}: {what}") for group in ("dropped", "rejected", "noted") for what, n in f[group].items()),
        *(("rejects", f"{root}/{name}") for name in manifest.rejects),
        ("tokens", f"{f['tokens']:,}, of which {f['tokens_trained']:,} are trained; {f['tokens_cut']:,} cut"),
        ("rows", f"{f['rows']:,} of length {f['max_target_length']:,}, fill {f['fill']:.2%}"),
        ("shards", f"{f['shards']:,}, {f['bytes'] / 1e6:,.1f} MB"),
        ("engine", ", ".join(f["engines"]) or "none: the input was tokenized"),
        ("speed", f"{seconds:,.1f} s, {f['tokens'] / seconds:,.0f} tokens/s"),
        *([("held out", f"{root}/{HOLDOUT}")] if manifest.holdout else []),
        *(("warning", text) for text in f["warnings"]),
    ]
    return "\n".join(f"{name:<9} {text}" for name, text in lines)
