"""Packing and cutting round images, and the batches that JAX gets."""

import itertools
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from reader import GrainPipelineBuilder
from shard_format import DatasetError, UsageError
from shard_format.io import storage
from tests.fixtures import documents, everything, same, segments, summary, take, write_jsonl
from tests.images.conftest import asked
from tests.photos import image_chats, opened, write_photos

NAMES = [f"{number}.png" for number in range(12)]
CHATS = image_chats(NAMES, 60)


@pytest.mark.parametrize("packing", ["best_fit", "first_fit"])
@pytest.mark.parametrize("overlong", ["whole_turns", "truncate", "windows", "drop"])
@pytest.mark.parametrize(("length", "most"), [(256, 3), (256, 1), (50, None)])
def test_a_row_has_whole_images_within_its_budgets(vision, raw, cli, packing, overlong, length, most):
    settings = {"packing": packing, "overlong": overlong, "max_target_length": length, "max_images_per_row": most}
    dataset = vision(write_jsonl(raw / "a.jsonl", CHATS), **settings)
    for _, row in itertools.groupby(sorted(segments(dataset), key=lambda each: each.row), lambda each: each.row):
        assert sum(len(each.images) for each in row) <= (most or length)
    for segment in segments(dataset):
        given = iter([(raw / name).read_bytes() for name in CHATS[segment.record - 1]["images"]])
        assert all(image in given for image in segment.images)  # in their order
        assert segment.text.count("<|vision_start|>") == segment.text.count("<|vision_end|>") == len(segment.images)
        assert not any("<|vision" in text or "<|image" in text for text, is_trained in segment.runs if is_trained)
    assert summary(dataset)["images"] > 10
    assert cli("verify", dataset, "--deep")[0] == 0


def test_a_prompt_whose_images_cannot_fit_says_so(vision, raw):
    source = write_jsonl(raw / "a.jsonl", [asked("what", *NAMES), asked("what", *NAMES[:3]), asked("why")])
    assert list(summary(vision(source, max_images_per_row=3))["dropped"]) == [
        "the prompt has more images than --max-images-per-row"
    ]
    assert "--image-args" in next(iter(summary(vision(source, max_target_length=100))["dropped"]))
    assert summary(vision(source, max_target_length=100, image_args={"max_pixels": 256}))["records_kept"] == 3


def test_a_pair_loses_no_turn_that_has_an_image(vision, raw):
    earlier = [*asked("old stone " * 30)["messages"], *asked("<image>")["messages"]]
    pair = {"chosen": "yes", "rejected": "no", "images": ["0.png"]}
    pairs = [
        pair | {"prompt": [*turns, {"role": "user", "content": "why"}]}
        for turns in (earlier, earlier[2:] + earlier[:2])
    ]
    dataset = vision(write_jsonl(raw / "a.jsonl", pairs), task="dpo", max_target_length=64)
    assert [(each.record, len(each.images)) for each in segments(dataset) if each.role == "prompt"] == [(1, 1)]


def test_an_image_is_stored_once_for_each_shard(vision, raw):
    dataset = vision(write_jsonl(raw / "a.jsonl", CHATS))
    (file,) = Path(dataset).glob("shards/*.images")
    assert file.stat().st_size == summary(dataset)["image_bytes"] == sum((raw / name).stat().st_size for name in NAMES)


def positions_by_hand(tokens, feature, grids):
    found, at, grids = [], 0, iter(grids)
    while len(found) < len(tokens):
        if tokens[len(found)] == feature:
            _, lines, columns = next(grids) // 2
            found += [[at, at + line, at + column] for line in range(lines) for column in range(columns)]
            at += max(lines, columns)
        else:
            found.append([at] * 3)
            at += 1
    return found


def test_a_mesh_gets_fixed_shapes_with_each_rows_own_pixels(vision, raw, image_processor):
    dataset = vision(write_jsonl(raw / "a.jsonl", CHATS), max_images_per_row=4)
    builder = GrainPipelineBuilder(dataset).shuffle(1).batch(8, drop_remainder=False, microbatches=2).shift()
    mesh = jax.make_mesh((4, 2), ("data", "sequence"))
    batches = list(builder.to_mesh(mesh, PartitionSpec("data", "sequence")).build())
    assert {each["pixel_values"].shape for each in batches} == {(2, 4, 1024, 384)}
    assert batches[0]["pixel_values"].sharding.spec == PartitionSpec(None, "data")
    for step, batch in enumerate(batches):
        batch = {key: np.asarray(array).reshape(8, *array.shape[2:]) for key, array in batch.items()}
        for row in range(8):
            own = [each for each in builder.trace(step) if each.batch_row == row]
            images = [opened(image) for each in own for image in each.images]
            expected = image_processor(images) if images else {"pixel_values": [], "image_grid_thw": []}
            for key, values in expected.items():
                assert np.array_equal(batch[key][row, : len(values)].ravel(), np.ravel(values))
                assert not batch[key][row, len(values) :].any()
            assert batch["image_count"][row] == len(images)
            grids = iter(expected["image_grid_thw"])
            for each in own:
                by_hand = positions_by_hand(each.tokens, each.layout.images.token_id, grids)
                assert batch["mrope_position"][row, each.start : each.start + each.length].tolist() == by_hand


def test_a_host_fetches_only_its_own_rows_images_and_resumes(vision, tmp_path, monkeypatch):
    chats = [asked("what", name) for name in write_photos(tmp_path / "raw", 64)]
    output = f"memory://{tmp_path.name}/out"
    vision(write_jsonl(tmp_path / "raw/a.jsonl", chats), output=output, max_images_per_row=2)
    builder, fetched, request = GrainPipelineBuilder(output).shuffle(0).batch(8), [], storage.request_range

    def noting(path, start, stop, *others):
        fetched.extend([stop - start] * path.endswith(".images"))
        return request(path, start, stop, *others)

    own = [
        len(image) for step in range(4) for each in builder.trace(step) if each.batch_row < 2 for image in each.images
    ]
    monkeypatch.setattr(storage, "request_range", noting)
    batches = list(builder.for_host(0, 4).build())
    assert sorted(fetched) == sorted(own)
    first, resumed = iter(builder.build()), iter(builder.for_host(0, 4).build())
    take(first, 2)
    resumed.set_state(first.get_state())
    assert same(next(resumed), batches[2])
    fsspec.filesystem("memory").rm(output, recursive=True)


def test_images_mix_with_text_but_not_with_another_policy(vision, raw):
    source = write_jsonl(raw / "a.jsonl", CHATS)
    images, text = vision(source), vision(documents(100), task="pretrain")
    builder = GrainPipelineBuilder.mix({text: 1, images: 1}).batch(8).shift()
    batch = next(iter(builder.build()))
    counts = [sum(len(each.images) for each in builder.trace(0) if each.batch_row == row) for row in range(8)]
    assert batch["image_count"].ravel().tolist() == counts
    assert min(counts) == 0 < max(counts)
    with pytest.raises(UsageError, match="different image policies"):
        GrainPipelineBuilder.mix({images: 1, vision(source, image_args={"max_pixels": 1024}): 1})
    with pytest.raises(UsageError, match="merge_segments"):
        builder.merge_segments().build()


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-9] + bytes(9), None])
def test_a_damaged_image_never_reaches_a_batch(vision, raw, damage):
    dataset = vision(write_jsonl(raw / "a.jsonl", CHATS))
    (file,) = Path(dataset).glob("shards/*.images")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(DatasetError, match=r"\.images is (damaged|missing).*verify --repair"):
        everything(dataset)
