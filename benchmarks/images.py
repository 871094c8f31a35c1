"""Image chats under Qwen3-VL's policy: preparing beside `datasets.map`, and reading beside TRL's vision collator."""

import io
import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks import corpora
from benchmarks.measuring import CORES, TOKENIZERS, TOOLS, WORK, Result, Run, fresh, peer, prepare
from shard_format.manifest import load_manifest
from shard_format.tally import Count

PHOTOS, LENGTH = 20_000, 4096
_SIZES = ((640, 480), (640, 480), (640, 427), (480, 640), (500, 375), (612, 612))  # the commonest in COCO
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def model() -> Path:
    """Returns a folder with Qwen3-VL's tokenizer, template and image settings."""
    folder = shutil.copytree(TOKENIZERS / "qwen3-tokenizer", fresh("qwen3-vl"))
    shutil.copy(TOOLS / "assets/trl/chat_templates/qwen3_vl.jinja", folder / "chat_template.jinja")
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
    return folder


def photo_chats(count: int = PHOTOS) -> Path:
    """Returns chats of one to three exchanges, each about its own crop of a real photograph.

    Past the first 20,000, a photo is an earlier one with other bytes at its end, so that it is stored anew.
    """
    folder, rng = WORK / f"photos-{count}", random.Random(0)
    if (folder / "chats.jsonl").exists():
        return folder / "chats.jsonl"
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    wallpapers = sorted(corpora.unpacked("mate-backgrounds").rglob("nature/*.jpg"))
    originals = [Image.open(path).convert("RGB") for path in wallpapers]
    manual = sorted(corpora.unpacked("python3.11-doc").rglob("*.rst.txt"))
    words = [word for path in manual for word in path.read_text().split()]

    def turn(role: str, most_words: int, *before: dict[str, str]) -> dict[str, object]:
        start = rng.randrange(len(words) - most_words)
        text = " ".join(words[start : start + rng.randrange(5, most_words)])
        return {"role": role, "content": [*before, {"type": "text", "text": text}]}

    lines = []
    for number in range(count):
        name = f"photos/{number}.jpg"
        if count > PHOTOS:
            content = (photo_chats().parent / f"photos/{number % PHOTOS}.jpg").read_bytes() + name.encode()
        else:
            content = _crop(rng.choice(originals), rng)
        (folder / name).write_bytes(content)
        turns = [turn("user", 20, {"type": "image"}), turn("assistant", 120)]
        turns += [each for _ in range(rng.randrange(3)) for each in (turn("user", 20), turn("assistant", 120))]
        lines.append(json.dumps({"messages": turns, "images": [name]}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
    return folder / "chats.jsonl"


def _crop(original: Image.Image, rng: random.Random) -> bytes:
    size, file = rng.choice(_SIZES), io.BytesIO()
    scale = rng.uniform(1, min(whole / part for whole, part in zip(original.size, size, strict=True)))
    left, top = (rng.uniform(0, whole - part * scale) for whole, part in zip(original.size, size, strict=True))
    box = left, top, left + size[0] * scale, top + size[1] * scale
    original.resize(size, Image.Resampling.NEAREST, box).save(file, "JPEG", quality=92)
    return file.getvalue()


def _prepared(source: Path, folder: Path) -> tuple[Run, Path]:
    return prepare(source, folder, "--task", "sft", length=LENGTH)


def images() -> Iterator[Result]:
    source, folder = photo_chats(), model()
    ours, dataset = _prepared(source, folder)
    theirs, manifest = peer("torch", "vision", "map", source, folder, fresh("peer"), CORES), load_manifest(str(dataset))
    assert theirs.json == manifest.tokens
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.0f} s, for the same {manifest.tokens:,} tokens"
    against = "datasets.map with the processor, on torchvision"
    yield Result("prepare, 20,000 image chats", against, theirs.seconds / ours.seconds, "×", detail)

    own, stored = (sum(file.stat().st_size for file in top.rglob("*.*")) for top in (source.parent / "photos", dataset))
    detail = f"{stored / 1e6:,.0f} MB against {own / 1e6:,.0f} MB"
    yield Result("the whole dataset's bytes", "the images' own", stored / own, "×", detail)

    rates = peer("torch", "vision", "read", source, folder, fresh("peer"), dataset).json
    (our_workers, our_rate), (their_workers, their_rate) = rates["ours"], rates["trl"]
    trained = manifest.counts[Count.TOKENS_TRAINED] / PHOTOS
    detail = (
        f"{our_rate * trained:,.0f} against {their_rate * trained:,.0f} trained tokens/s "
        f"({our_workers} and {their_workers} workers)"
    )
    yield Result("to_torch, image chats", "TRL's vision collator", our_rate / their_rate, "×", detail)
    fill = 100 * manifest.tokens / manifest.rows / LENGTH
    yield Result("fill of its rows", "", fill, "%", f"TRL's padded batches of 8 are {rates['trl fill']:.0%} full")


def image_memory() -> Iterator[Result]:
    peaks = []
    for count in (PHOTOS, 10 * PHOTOS):
        source, folder = photo_chats(count), model()
        job, dataset = _prepared(source, folder)
        peaks.append((job.worker_mb, peer("torch", "vision", "hold", source, folder, fresh("peer"), dataset).peak_mb))
    for name, (few, many) in zip(("a worker", "a reader"), zip(*peaks, strict=True), strict=True):
        detail = f"{many:,.0f} MB against {few:,.0f} MB"
        yield Result(f"memory of {name}, 200,000 photos", "20,000", many / few, "×", detail)
