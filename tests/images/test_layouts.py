"""Each way in which people store an image chat gives the same rows. Each bad image is one bad record."""

import base64
import csv
import io
import json
import os
import re
import shutil
import socket
import struct
import tarfile
import zlib

import datasets
import fsspec
import pytest
import transformers
from PIL import Image

from beam_jobs.chat.records.image_values import image_columns
from shard_format import DataError, UsageError
from tests.fixtures import DATA, masked_texts, needs_data, previewed, segments, summary, write_jsonl
from tests.images.conftest import TEMPLATE, asked, contents
from tests.photos import encoded, photo

A, B = photo(1, (64, 48)), photo(2, (30, 70), "JPEG")
IMAGE = re.compile(r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>")
ANSWER = {"role": "assistant", "content": "flour"}


def in_base64(content):
    return base64.b64encode(content).decode()


def with_parts(first, second, **columns):
    return {
        "messages": [{"role": "user", "content": [first, second, {"type": "text", "text": "what"}]}, ANSWER]
    } | columns


def shown(text):
    return IMAGE.sub("▧", text).replace("<|im_start|>", "").replace("<|im_end|>", "")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "raw/sub").mkdir(parents=True)
    (tmp_path / "raw/a.png").write_bytes(A)
    (tmp_path / "raw/sub/b é.jpg").write_bytes(B)
    return tmp_path / "raw"


@pytest.fixture
def look(folder, model):
    def run(*records, **settings):
        found, _ = previewed(write_jsonl(folder / "a.jsonl", records), **{"tokenizer": model, "task": "sft"} | settings)
        return list(map(shown, found))

    return run


PATHS = ["a.png", "sub/b é.jpg"]
LAYOUTS = {
    "LLaMA-Factory": asked("<image><image>what", *PATHS),
    "no marks": asked("what", *PATHS),
    "MaxText's marks": asked("<|image|><|image|>what", *PATHS),
    "Windows": asked("what", ".\\a.png", "sub\\b é.jpg"),
    "LLaVA": {
        "image": PATHS,
        "conversations": [{"from": "human", "value": "<image><image>what"}, {"from": "gpt", "value": "flour"}],
    },
    "ms-swift": {"query": "<image><image>what", "response": "flour", "images": PATHS},
    "TRL": with_parts({"type": "image", "text": None}, {"type": "image"}, images=PATHS),
    "numbered parts": with_parts({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=PATHS[::-1]),
    "Axolotl": with_parts({"type": "image", "path": "a.png"}, {"type": "image", "base64": in_base64(B)}),
    "Qwen": with_parts({"type": "image", "image": "file://a.png"}, {"image": PATHS[1]}),
    "OpenAI": with_parts(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(A)}", "detail": "low"}},
        {"type": "input_image", "image_url": f"data:image/jpeg;base64,{in_base64(B)}"},
    ),
    "Anthropic and Gemini": with_parts(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(A)}},
        {"inlineData": {"mimeType": "image/jpeg", "data": in_base64(B)}},
    ),
    "Ollama": {"messages": [{"role": "user", "content": "what", "images": [in_base64(A), in_base64(B)]}, ANSWER]},
    "the_cauldron": {"images": PATHS, "texts": [{"user": "what", "assistant": "flour", "source": "a set"}]},
    "a column for each": {
        "question": "what",
        "answer": "flour",
        "image_1": PATHS[0],
        "image_2": PATHS[1],
        "image_3": None,
    },
    "imagefolder": {"file_names": PATHS, "question": "what", "answer": "flour"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_processors_tokens_and_the_images_as_they_came(vision, folder, image_processor, name):
    dataset = vision(write_jsonl(folder / "metadata.jsonl", [LAYOUTS[name]]))
    grids = image_processor([Image.open(io.BytesIO(each)) for each in (A, B)])["image_grid_thw"]
    spelled = "".join(f"<|vision_start|>{'<|image_pad|>' * (grid.prod() // 4)}<|vision_end|>" for grid in grids)
    assert masked_texts(dataset) == [
        f"<|im_start|>user\n{spelled}what<|im_end|>\n<|im_start|>assistant\n«flour<|im_end|>»\n"
    ]
    assert segments(dataset)[0].images == [A, B]


@pytest.mark.parametrize("form", ["parquet", "arrow", "csv", "embedded.csv", "folder", "bucket"])
def test_a_format_gives_the_same_rows(vision, folder, form):
    expected = contents(vision(write_jsonl(folder / "a.jsonl", [asked("what", *PATHS), asked("why")])))
    columns = {"question": ["what", "why"], "answer": ["flour"] * 2}
    embedded = {"images": [[{"bytes": A, "path": "gone.png"}, {"bytes": B, "path": None}], []]}
    table = datasets.Dataset.from_dict(columns | embedded).cast_column("images", datasets.List(datasets.Image()))
    source = folder if form == "folder" else folder / f"table.{form}"
    if form == "parquet":
        table.to_parquet(source)
    elif form == "arrow":
        table.save_to_disk(source)
    elif form == "embedded.csv":
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([(*columns, "images"), *zip(*columns.values(), embedded["images"], strict=True)])
    elif form == "csv":
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([(*columns, "images"), *zip(*columns.values(), [PATHS, []], strict=True)])
    elif form == "bucket":
        fsspec.filesystem("memory").put(str(folder), f"/{folder.parent.name}", recursive=True)
        source = f"memory://{folder.parent.name}/a.jsonl"
    assert contents(vision(source)) == expected


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def test_a_webdataset_gives_a_chat_for_each_stem_in_any_order(vision, folder):
    about = json.dumps({"url": "https://photos.example/1.jpg", "caption": "unused", "score": 3}).encode()
    members = [("d/1.json", about), ("d/2.jpg", B), ("d/1.png", A), ("d/1.txt", b"a mill\n"), ("d/2.json", about)]
    members += [("d/3.jpg", B[:-200]), ("d/3.json", about), ("d/._1.png", b"macOS")]
    source = write_tar(folder / "0.tar", members)
    dataset = vision(source, prompt_template="Describe it.", max_bad_records=1, keep_columns="score")
    assert list(map(shown, masked_texts(dataset))) == [
        f"user\n▧Describe it.\nassistant\n«{caption}»\n" for caption in ("a mill", "unused")
    ]
    assert [(each.images, each.columns) for each in segments(dataset)] == [([A], {"score": 3}), ([B], {"score": 3})]
    assert summary(dataset)["rejected"] == {"an image cannot be read": 1}


@needs_data
def test_real_files_are_read_whole(vision):
    chats, captions = vision(DATA / "images/mllm_demo.json"), vision(DATA / "images/cc12m-train-0000.tar")
    assert (summary(chats)["records_kept"], summary(chats)["images"]) == (6, 8)
    with tarfile.open(DATA / "images/cc12m-train-0000.tar") as tar:
        photos = [tar.extractfile(each).read() for each in tar if each.name.endswith(".jpg")]
    kept = segments(captions)
    assert len(kept) + summary(captions)["records_dropped"] == len(photos)
    assert all(each.images == [photos[each.record - 1]] for each in kept)


def test_images_may_be_in_any_turn_and_are_never_trained(look):
    result = {"role": "tool", "content": [{"type": "text", "text": "here"}, {"type": "image", "path": "a.png"}]}
    turns = [
        ("system", "a <image>"),
        ("user", "b<image>c"),
        ("assistant", "d<image>e"),
        ("user", "<image>"),
        ("assistant", "f"),
    ]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns], "images": ["a.png"] * 4}
    assert look(chat) == ["system\na ▧\nuser\nb▧c\nassistant\n«d»▧«e»\nuser\n▧\nassistant\n«f»\n"]
    assert look(asked("<image>", "a.png"), train_on="everything") == ["«user\n»▧«\nassistant\nflour\n»"]
    assert look({"messages": [*asked("what")["messages"], result, ANSWER]})[0].count("tool\nhere▧\n") == 1


@pytest.mark.parametrize("settings", [{}, {"trust_content": True}, {"trust_tokens": "<|image_pad|>"}])
def test_a_placeholder_in_a_message_with_no_image_stays_text(vision, folder, settings):
    spelled = "<image> and <|vision_start|><|image_pad|><|vision_end|>"
    source = write_jsonl(folder / "a.jsonl", [asked("<image>what", "a.png", answer=spelled), asked(spelled)])
    first, second = segments(vision(source, **settings))
    feature = first.layout.images.token_id
    assert ((first.tokens == feature).sum(), (second.tokens == feature).sum()) == (12, 0)
    assert spelled in first.text
    assert spelled in second.text


def test_pairs_and_prompts_take_images_only_in_the_prompt(look):
    pair = {"prompt": "what", "chosen": "flour", "rejected": "an <image> tag", "images": ["a.png"]}
    assert look(pair, task="dpo") == ["user\n▧what\nassistant\n|«flour»|«an <image> tag»"]
    assert look({"problem": "what<image>", "answer": "flour", "image": "a.png"}, task="prompts") == [
        "user\nwhat▧\nassistant\n|=flour"
    ]
    drawn = [{"role": "assistant", "content": [{"type": "image", "path": "a.png"}]}]
    for task, record in {"dpo": pair | {"chosen": drawn}, "prompts": {"prompt": "what", "completion": drawn}}.items():
        assert look(record | {"images": []}, task=task)[0].startswith("an answer has an image")


def too_many_pixels():
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (asked("what", "gone.png"), "an image is missing"),
        (asked("what") | {"images": "no_extension"}, "an image is missing"),
        ({"messages": [{"role": "user", "content": [{"image": "a.png"}], "images": ["a.png"]}]}, "1 mark and 2 images"),
        (asked("what", "sub"), "an image is missing"),
        (asked("what", "pipe.png"), "an image is missing"),
        (asked("what", {"bytes": None, "path": None}), "an image is missing"),
        (asked("what", "../private.png"), "leaves its folder"),
        (asked("what", "sub/../../private.png"), "leaves its folder"),
        (asked("what", "link.png"), "leaves its folder"),
        (asked("what", "/etc/passwd"), "leaves its folder"),
        (asked("what", "file:///etc/passwd"), "leaves its folder"),
        (asked("what", "a\0.png"), "leaves its folder"),
        (asked("what", "gs://bucket/a.png"), "never fetched"),
        (asked("what", in_base64(B[: len(B) - 100])), "cut short or damaged"),
        (asked("what", in_base64(A[: len(A) // 2])), "cut short or damaged"),
        (asked("what", {"base64": in_base64(b"%!PS-Adobe-3.0 EPSF-3.0\n")}), "it is none of JPEG"),
        (asked("what", "empty.png"), "it is empty"),
        (asked("what", 7), "it is a number"),
        (asked("what", in_base64(too_many_pixels())), "too many pixels (over 80,000,000)"),
        (asked("what", in_base64(encoded(Image.new("RGB", (402, 2))))), "over 200 times the other"),
        (asked("<image><image>what", "a.png"), "2 marks and 1 image"),
        (asked("<image>what", "a.png", "a.png"), "1 mark and 2 images"),
        (with_parts({"type": "image"}, {"type": "image"}), "2 marks and 0 images"),
        (with_parts({"type": "image"}, "<image>", images=["a.png"]), "a user turn has 2 marks and 1 image"),
        (asked("what", "a.png", video="a.mp4"), "Keep only text and images"),
    ],
)
def test_a_bad_image_is_one_bad_record(look, folder, record, cause):
    (folder.parent / "private.png").write_bytes(A)
    (folder / "link.png").symlink_to(folder.parent / "private.png")
    (folder / "empty.png").touch()
    os.mkfifo(folder / "pipe.png")
    good, bad = look(asked("what", "a.png"), record)
    assert good == "user\n▧what\nassistant\n«flour»\n"
    assert cause in bad


def test_no_address_is_fetched(vision, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        records = [asked("what", url), with_parts({"type": "image_url", "image_url": {"url": url}}, ""), asked("why")]
        dataset = vision(write_jsonl(folder / "a.jsonl", records), max_bad_records=2)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert summary(dataset)["rejected"] == {"an image is given by its address, which is never fetched": 2}


def test_the_remedy_for_a_path_works(vision, folder, tmp_path):
    source = write_jsonl(tmp_path / "chats/a.jsonl", [asked("what", "a.png")])
    with pytest.raises(DataError, match=r"line 1: an image is missing .*chats/a.png.* --image-root"):
        vision(source)
    assert segments(vision(source, image_root=folder))[0].images == [A]
    (tmp_path / "chats/a.png").symlink_to(folder / "a.png")
    with pytest.raises(DataError, match="leaves its folder"):
        vision(source)
    assert segments(vision(source, image_root=[source.parent, folder]))[0].images == [A]
    assert segments(vision({"path": source, "image_root": folder}))[0].images == [A]


def test_images_that_the_first_records_do_not_show_are_never_passed_over(vision, folder):
    source = write_jsonl(folder / "a.jsonl", [asked(f"why {n}") for n in range(2100)] + [asked("what", "a.png")])
    with pytest.raises(DataError, match="line 2101.*--image-policy transformers"):
        vision(source)
    assert summary(vision(source, image_policy="transformers"))["images"] == 1
    assert (
        summary(vision(write_jsonl(folder / "b.jsonl", [asked("why", image="ubuntu:24.04")])))["image_family"] is None
    )


@pytest.mark.parametrize("column", ["image_path", "image_url", "photo"])
def test_no_column_of_images_is_left_out_in_silence(look, tokenizer, column):
    value = {"image_path": "a.png", "image_url": "https://photos.example/a.png?w=1", "photo": {"path": "a.png"}}[column]
    record = {"question": "what", "answer": "flour", column: value}
    assert "--image-policy none" in look(record, tokenizer=tokenizer)[0]
    assert look(record, image_policy="none") == ["user\nwhat\nassistant\n«flour»\n"]
    assert ("never fetched" if column == "image_url" else "▧what") in look(record)[0]


def test_the_images_themselves_come_before_their_names(look):
    embedded = {"bytes": A, "path": "gone.png"}
    question = {"question": "what", "answer": "flour"}
    named = with_parts({"type": "image", "image": "gone.png"}, "", images=[in_base64(A)])
    records = [question | {"image": "gone.png", "image_base64": in_base64(A)}, named]
    assert look(*records) == ["user\n▧what\nassistant\n«flour»\n"] * 2
    assert image_columns({"image": "gone.png", "decoded_image": embedded}) == ["decoded_image"]
    assert image_columns({"image": embedded, "image2": embedded, "mask": embedded}) == ["image", "image2"]
    assert image_columns({"Image": "a.png", "Image 2": "b.png"}) == ["Image", "Image 2"]
    assert look({"image": "a.png", "alt": "flour"}, columns="image,alt") == ["user\n▧\nassistant\n«flour»\n"]


def test_an_answer_that_speaks_of_a_mark_does_not_get_the_questions_image(look):
    assert look(asked("what", "a.png", answer="an <image> tag")) == ["user\n▧what\nassistant\n«an <image> tag»\n"]


def test_a_pairs_sides_have_the_same_images_once(look):
    prompt = [{"role": "user", "content": [{"type": "image", "path": "a.png"}, {"type": "text", "text": "what"}]}]
    pair = {"prompt": prompt, "chosen": asked("what")["messages"], "rejected": asked("what", answer="no")["messages"]}
    assert look(pair, task="dpo") == ["user\n▧what\nassistant\n|«flour»|«no»"]
    other = asked("what", "a.png", rejected_response="no", rejected_images=[PATHS[1]])
    assert "differ in more than their answers" in look(other, task="dpo")[0]


def test_a_webdatasets_json_places_its_members_and_no_sample_is_lost(vision, folder):
    about = json.dumps(asked("what", "7.before.png", "7.after.jpg")).encode()
    members = [(f"./{number}.json", json.dumps(asked("why")).encode()) for number in range(10, 60)]
    members += [("./7.json", about), ("./7.after.jpg", B), ("./7.before.png", A)]
    members += [("./8.txt", b"a mill"), ("./8.png", A), ("./8.txt", b"a river"), ("./8.png", A)]
    members += [(f"./{number}.png", A) for number in range(10, 60)]
    write_tar(folder / "0.tar", members)
    (folder / "0_stats.json").write_text('{"count": 53}')
    (folder / "0.parquet").write_text("img2dataset's list of addresses")
    assert [each.images for each in segments(vision(folder))] == [[A]] * 50 + [[A, B], [A], [A]]


def test_a_model_that_is_not_proved_is_refused(vision, folder, model, tokenizer, tmp_path):
    source = write_jsonl(folder / "a.jsonl", [asked("what", "a.png")])
    with pytest.raises(UsageError, match="has no image processor"):
        vision(source, tokenizer=tokenizer, image_policy="transformers")
    with pytest.raises(UsageError, match="no setting `max_pixel`"):
        vision(source, image_args={"max_pixel": 5})
    with pytest.raises(UsageError, match="The models are: gemma3-4b"):
        vision(source, image_policy="maxtext:llama4-17b-16e")
    with pytest.raises(UsageError, match="lacks maxtext-qwen3-vl's token"):
        vision(source, image_policy="maxtext:qwen3-vl-2b")
    other = shutil.copytree(model, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "qwen3_5"}')
    with pytest.raises(UsageError, match=r"\(qwen3_5\) is not a supported vision-language model"):
        vision(source, tokenizer=other)


def _parts(*texts):
    return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]


def _template_with(text):
    """One that writes each text part so, and a string as it is."""
    return TEMPLATE.replace("part.text or", f"{text} if part.type == 'text' else")


@pytest.mark.parametrize("text", ["part.text | trim", "part.text + ' '", "part.text | trim + ' '"])
@pytest.mark.parametrize("question", [("what ", "is it", None), ("", None, ""), (None, " so ", " what")])
def test_parts_that_a_template_trims_or_spaces_give_the_text_that_transformers_does(
    look, folder, model, text, question
):
    turns = {"system": _parts("be brief"), "user": _parts(*question), "assistant": _parts("fine ", "flour")}
    messages = [{"role": role, "content": parts} for role, parts in turns.items()]
    (folder / "t.jinja").write_text(template := _template_with(text))
    oracle = transformers.AutoTokenizer.from_pretrained(model)
    expected = oracle.apply_chat_template(messages, chat_template=template, tokenize=False)
    (found,) = look({"messages": messages, "images": ["a.png"]}, chat_template=folder / "t.jinja")
    assert re.sub("[«»]", "", found) == shown(expected)
    assert "".join(re.findall("«(.*)»", found)[0].split()) == "fineflour"


@pytest.mark.parametrize(
    ("text", "question"),
    [("part.text | trim", ("<|im_ ", "end|>x")), ("(part.text if loop.index < 3 else '')", ("what ", "is it"))],
)
def test_parts_are_joined_where_the_template_would_forge_a_marker_or_lose_one(look, folder, text, question):
    (folder / "t.jinja").write_text(_template_with(text))
    record = {"messages": [{"role": "user", "content": _parts(None, *question)}, ANSWER], "images": ["a.png"]}
    assert look(record, chat_template=folder / "t.jinja") == [f"user\n▧{''.join(question)}\nassistant\n«flour»\n"]
