"""Curation, and every command that looks into a dataset or changes it, sees the images."""

import base64
import json
import re
import shutil
from pathlib import Path

import datasets
import pytest

from beam_jobs.output import write
from shard_format import DataError, UsageError
from tests.fixtures import segments, summary, write_jsonl
from tests.images.conftest import asked, contents, stored_bytes
from tests.photos import opened, photo, write_photos

QUESTION = "What does this old stone mill by the river grind into flour?"


@pytest.fixture
def alike(tmp_path):
    """Twelve chats that differ only in their images, which have one size: so all have the same tokens."""
    (tmp_path / "raw").mkdir()
    for number in range(12):
        (tmp_path / f"raw/{number}.png").write_bytes(photo(number))
    write_jsonl(tmp_path / "raw/a.jsonl", [asked(QUESTION, f"{number}.png", id=number) for number in range(12)])
    return tmp_path / "raw"


def images_of(dataset):
    return [image for each in segments(dataset) for image in each.images]


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_duplicates_have_the_same_images_under_any_name(vision, alike, tmp_path, dedup):
    settings = {"dedup": dedup, "append": True, "output": tmp_path / "out"}
    assert summary(vision(alike, **settings))["records_kept"] == 12
    shutil.copy(alike / "3.png", alike / "copy.png")
    inline = base64.b64encode(photo(4)).decode()
    write_jsonl(alike / "b.jsonl", [asked(QUESTION, "copy.png"), asked(QUESTION, inline), asked("why", "3.png")])
    assert summary(vision(alike, **settings))["dropped"] == {"exact duplicate": 2}
    write_jsonl(alike / "c.jsonl", [asked(QUESTION.upper(), "5.png"), asked(QUESTION.upper(), "5.png", "6.png")])
    assert summary(vision(alike, **settings))["records_kept"] == (14 if dedup == "near" else 15)


def test_an_image_that_is_removed_after_another_removal_stays_out(vision, alike, tmp_path, cli):
    dataset = vision(alike, id_column="id")
    assert cli("remove", dataset, "--id=1")[0] == cli("remove", dataset, "--image", alike / "3.png")[0] == 0
    write_jsonl(alike / "b.jsonl", [asked("And this?", "3.png", id="b"), asked("And that?", "4.png", id="c")])
    found = images_of(vision(alike, id_column="id", output=dataset, append=True))
    assert (found.count(photo(3)), found.count(photo(4))) == (0, 2)


def test_a_file_is_a_copy_only_if_its_images_are_too(vision, alike, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_jobs.plan.append.same_images._RECORDS_COMPARED", 5)
    folders = (alike, *(shutil.copytree(alike, tmp_path / name) for name in ("same", "varied")))
    (tmp_path / "varied/11.png").write_bytes(photo(12))
    assert sorted(images_of(vision(folders))) == sorted(map(photo, [*range(12), *range(11), 12]))


@pytest.mark.parametrize("settings", [{}, {"mask_pii": True}, {"dedup": "exact"}])
def test_an_image_is_on_one_side_of_the_holdout_whatever_is_asked(vision, tmp_path, settings):
    names = write_photos(tmp_path / "raw", 40)
    chats = [asked(question, name) for question in (QUESTION, "What colour is it?") for name in names]
    dataset = vision(write_jsonl(tmp_path / "raw/a.jsonl", chats), holdout_fraction=0.3, **settings)
    trained, held_out = set(images_of(dataset)), set(images_of(f"{dataset}/holdout"))
    assert len(trained) + len(held_out) == len(trained | held_out) == 40
    assert 5 < len(held_out) < 20


def test_a_purge_erases_one_image_for_good_and_spares_the_records_with_its_tokens(vision, alike, cli, tmp_path):
    settings = {"id_column": "id", "append": True, "output": tmp_path / "out"}
    dataset = vision(alike, **settings)
    assert cli("remove", dataset, "--id", 3)[0] == 0
    assert images_of(dataset) == [photo(number) for number in range(12) if number != 3]
    assert photo(3) in stored_bytes(dataset)
    status, said, _ = cli("remove", dataset, "--id", 3, "--purge")
    assert (status, photo(3) in stored_bytes(dataset)) == (0, False), said
    (alike / "new.png").write_bytes(photo(99))
    write_jsonl(alike / "b.jsonl", [asked(QUESTION, name, id=name) for name in ("3.png", "new.png")])
    assert images_of(vision(alike, **settings))[-2:] == [photo(11), photo(99)]
    assert photo(3) not in stored_bytes(dataset)
    assert summary(dataset)["image_bytes"] == sum(map(len, images_of(dataset)))
    for snapshot in (1, 4):
        assert cli("verify", dataset, "--deep", "--snapshot", snapshot)[0] == 0


def test_a_file_with_known_bytes_is_new_if_its_images_are(vision, alike, tmp_path):
    settings = {"append": True, "output": tmp_path / "out"}
    vision(alike, **settings)
    other = shutil.copytree(alike, tmp_path / "other")
    for number in range(12):
        (other / f"{number}.png").write_bytes(photo(100 + number))
    assert len(set(images_of(vision(other, **settings)))) == 24
    for moved in (alike.rename(tmp_path / "first"), other.rename(tmp_path / "second")):
        assert summary(vision(moved, **settings))["images"] == 24


def test_a_run_that_cannot_add_the_images_says_so(vision, alike, tmp_path):
    source = write_jsonl(tmp_path / "chats/a.jsonl", [asked("why"), asked("what", "0.png")])
    dataset = vision(source, max_bad_records=1)
    with pytest.raises(UsageError, match="with another --image-root"):
        vision(source, output=dataset, image_root=alike)
    text = vision(write_jsonl(tmp_path / "text.jsonl", [asked("why")]))
    with pytest.raises(UsageError, match="has only text"):
        vision(alike, output=text, append=True, image_policy="transformers")


def test_a_removal_names_the_records_that_keep_its_image_and_no_others(vision, alike, cli):
    write_jsonl(alike / "b.jsonl", [asked("why", "3.png", id="other")])
    said = cli("remove", vision(alike, id_column="id"), "--id", 3, "--purge")[1]
    assert [line for line in said.splitlines() if "stays" in line] == [
        f"{alike}/b.jsonl, record 1, id other: has one of its images too, and stays"
    ]


def test_an_image_is_found_and_removed_by_its_file(vision, alike, cli, tmp_path):
    write_jsonl(alike / "b.jsonl", [asked("why", "1.png", "3.png")])
    dataset = vision(alike, append=True, output=tmp_path / "out")
    found = map(json.loads, cli("find", dataset, "--image", alike / "3.png", "--json")[1].splitlines())
    assert [(Path(each["file"]).name, each["record"]) for each in found] == [("a.jsonl", 4), ("b.jsonl", 1)]
    assert cli("remove", dataset, "--image", alike / "3.png")[0] == 0
    assert cli("remove", dataset, "--image", alike / "3.png", "--purge")[0] == 0
    write_jsonl(alike / "c.jsonl", [asked("another question", "3.png"), asked("another question", "4.png")])
    assert summary(vision(alike, append=True, output=dataset))["records_kept"] == 12
    assert photo(3) not in stored_bytes(dataset)
    assert photo(3) not in images_of(vision(alike, exclude_removed=dataset, max_target_length=128))
    assert cli("find", dataset, "--image", alike / "3.png")[0] == 1
    assert "has the image" in cli("remove", dataset, "--image", alike / "a.jsonl")[2]


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-9] + bytes(9), None])
def test_verify_finds_damage_and_repair_restores_the_bytes(vision, alike, cli, damage):
    dataset = vision(alike, id_column="id")
    cli("remove", dataset, "--id", 3, "--purge")
    (file,) = Path(dataset).glob("shards/*.images")
    whole = file.read_bytes()
    file.write_bytes(damage(whole)) if damage else file.unlink()
    status, *said = cli("verify", dataset)
    assert (status, file.name in "".join(said)) == (1, True)
    (alike / "5.png").write_bytes(photo(55))
    assert "an image has changed or gone" in "".join(cli("verify", dataset, "--repair")[1:])
    (alike / "5.png").write_bytes(photo(5))
    assert cli("verify", dataset, "--repair")[0] == 0
    assert file.read_bytes() == whole


def test_an_image_that_turns_up_later_does_not_hinder_a_repair(vision, alike, cli):
    (alike / "5.png").unlink()
    dataset = vision(alike, max_bad_records=1)
    before = contents(dataset)
    (alike / "5.png").write_bytes(photo(5))
    shutil.rmtree(f"{dataset}/shards")
    assert cli("verify", dataset, "--repair", "--deep")[0] == 0
    assert contents(dataset) == before


def test_a_corrected_file_takes_its_old_images_out_and_the_shard_can_be_repaired(vision, alike, cli, tmp_path):
    settings = {"append": True, "replace_changed": True, "output": tmp_path / "out"}
    (alike / "old.png").write_bytes(photo(50))
    write_jsonl(alike / "b.jsonl", [asked("why", "old.png")])
    vision(alike, **settings)
    write_jsonl(alike / "b.jsonl", [asked("why not", "0.png")])
    dataset = vision(alike, **settings)
    before = contents(dataset)
    assert photo(50) not in images_of(dataset)
    shutil.rmtree(f"{dataset}/shards")
    assert cli("verify", dataset, "--repair")[0] == 0
    assert contents(dataset) == before
    with pytest.raises(UsageError, match="the image policy was"):
        vision(alike, image_args={"max_pixels": 1024}, **settings)


def test_a_killed_run_is_finished_and_clean_deletes_only_its_leftovers(vision, alike, cli, tmp_path, monkeypatch):
    settings, write_rows = {"output": tmp_path / "out", "append": True, "block_bytes": 9000}, write.write_rows
    expected = contents(vision(alike, block_bytes=9000))

    def dying(root, stem, *others):
        shard = write_rows(root, stem, *others)
        if stem.endswith("00002"):
            raise OSError("killed")
        return shard

    with monkeypatch.context() as patch:
        patch.setattr(write, "write_rows", dying)
        with pytest.raises(DataError):
            vision(alike, **settings)
        min(tmp_path.glob("out/shards/*.images")).unlink()  # its receipt must not count
    dataset = vision(alike, **settings)
    files = set(tmp_path.glob("out/shards/*"))
    write_jsonl(alike / "b.jsonl", [asked("why", f"{number}.png") for number in range(12)])
    with monkeypatch.context() as patch:
        patch.setattr(write, "write_rows", dying)
        with pytest.raises(DataError):
            vision(alike, **settings)
    assert set(tmp_path.glob("out/shards/*.images")) - files
    assert cli("clean", dataset, "--grace-hours", 0)[0] == 0
    assert set(tmp_path.glob("out/shards/*")) == files
    assert contents(dataset) == expected


def test_a_formatter_and_a_stage_may_give_and_edit_images(vision, alike, write_module):
    write_module(
        "own.py",
        "def named(record):\n    return {'question': 'what', 'answer': 'flour', 'image': f\"{record['n']}.png\"}\n"
        "class Edit:\n    def __call__(self, documents):\n        for each in documents:\n"
        "            each.turns[0]['content'] = 'see ' + each.turns[0]['content'] * (1 + (each.id == 1))\n",
    )
    source = write_jsonl(alike / "n.jsonl", [{"n": number} for number in (0, 1, 2, 0)])
    dataset = vision(source, formatter="own:named", stage="own:Edit", id_column="n", max_bad_records=1, dedup="exact")
    assert images_of(dataset) == [photo(0), photo(2)]
    assert segments(dataset)[0].text.startswith("<|im_start|>user\nsee <|vision_start|>")
    assert summary(dataset)["rejected"] == {"the marks do not match the images": 1}


def test_an_export_has_the_images_as_they_came(vision, alike, cli):
    write_jsonl(alike / "b.jsonl", [asked("why"), asked("why", "1.png", "3.png")])
    dataset = vision(alike)
    assert cli("export", dataset, "--to", "parquet")[0] == 0
    rows = datasets.load_dataset(f"{dataset}-parquet", split="train")
    assert rows[13]["images"][1].tobytes() == opened(photo(3)).tobytes()
    rows = rows.cast_column("images", datasets.List(datasets.Image(decode=False)))
    found = [(row["input_ids"], [image["bytes"] for image in row["images"]]) for row in rows]
    assert found == [(tokens, images) for tokens, _, images in contents(dataset)]


def test_the_commands_show_images(vision, alike, cli, tmp_path, model):
    dataset = vision(alike)
    assert "images    12 for qwen3-vl" in cli("inspect", dataset)[1]
    said = cli("trace", dataset, "--step", 0, "--batch-size", 1)[1]
    assert "<|vision_start|>⟪12 image tokens⟫<|vision_end|>" in said
    assert f"64x48 pixels, {len(photo(0)):,} bytes" in said
    cli("report", dataset, "--output", tmp_path / "report.html")
    thumbnails = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "report.html").read_text())
    assert thumbnails
    assert {opened(base64.b64decode(each)).size for each in thumbnails} == {(64, 48)}
    flags = "--input", alike, "--tokenizer", model, "--task", "sft", "--max-target-length", 256
    assert "64x48 pixels" in cli("preview", *flags)[1]
