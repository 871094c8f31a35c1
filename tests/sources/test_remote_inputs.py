"""Inputs and datasets in a bucket: few requests for each file, and errors that give the cause and the remedy."""

import gzip
import io
import random
import re

import gcsfs
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from beam_jobs.sources.formats.tf_example import Example
from beam_jobs.sources.io.streams import RemoteFile
from shard_format import UsageError
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.io.array_records import RemoteArrayRecord
from tests.fixtures import command, documents, everything, same, summary, texts, write_jsonl
from tests.servers import Bucket, as_cloud_storage, failure, serving


@pytest.fixture
def bucket():
    with as_cloud_storage(Bucket()) as served:
        yield served


def array_record(path, records, options):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        "group_size:1,snappy",
        "group_size:7",
        "group_size:3,brotli",
        "group_size:1,uncompressed",
        "group_size:4,transpose",
        "group_size:50,pad_to_block_boundary",
    ],
)
def test_any_run_of_a_remote_files_records_is_what_was_written(tmp_path, options):
    rng = random.Random(options)
    for count, longest in ((0, 1), (1, 9), (40, 150_000), (40_000 if "size:1" in options else 900, 40)):
        records = [rng.randbytes(rng.randrange(longest)) for _ in range(count)]
        content = array_record(tmp_path / "a", records, options)
        file = RemoteArrayRecord(len(content), lambda start, stop, content=content: content[start:stop])
        assert file.record_count == count
        for _ in range(10 if count else 0):
            first = rng.randrange(count)
            stop = rng.choice([first + 1, count, rng.randint(first + 1, count)])
            with file.open(first, stop) as reader:
                assert reader.read(first, stop) == records[first:stop]


def test_a_mutated_footer_gives_the_right_records_or_an_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    records = [rng.randbytes(20) for _ in range(30)]
    original = array_record(tmp_path / "a", records, "group_size:1,snappy")
    used = [*range(64, len(original[: 1 << 16].rstrip(b"\0"))), *range(1 << 16, (1 << 16) + 110)]
    for _ in range(400):
        content = bytearray(original)
        content[rng.choice(used[-450:])] ^= rng.randrange(1, 256)
        try:
            with RemoteArrayRecord(len(content), lambda a, b, c=bytes(content): c[a:b]).open(0, 30) as reader:
                assert reader.read(0, 30) == records
            outcomes.add("right")
        except RuntimeError:
            outcomes.add("refused")
    assert "refused" in outcomes


def test_a_remote_file_reads_as_its_bytes_do_and_in_few_requests():
    rng, requests = random.Random(0), []
    content = rng.randbytes(100 << 20)

    def opened():
        return io.BufferedReader(RemoteFile(len(content), lambda a, b: requests.append(b - a) or content[a:b]))

    assert opened().read() == content
    assert (len(requests), sum(requests)) == (5, len(content))
    file = opened()
    for _ in range(100):
        start, size = rng.randrange(len(content) + 9), rng.randrange(3 << 20)
        assert (file.seek(start), file.read(size)) == (start, content[start : start + size])


def test_an_array_record_input_is_split_as_a_local_one_and_each_part_costs_two_requests(bucket, mill, tmp_path):
    def example(text):
        message = Example()
        message.features.feature.add(key="text").value.bytes_list.value.append(text.encode())
        return message.SerializeToString()

    bucket.objects["a.array_record"] = array_record(
        tmp_path / "a.array_record", map(example, documents(500)), "group_size:1"
    )
    dataset = mill("gs://bucket/a.array_record", block_bytes=100_000)
    assert same(everything(dataset), everything(mill(tmp_path / "a.array_record", block_bytes=100_000)))
    assert len(bucket.reads()) <= 2 * summary(dataset)["shards"] + 3 < 20


@pytest.mark.parametrize("work", ["verify", "export", "re-chunk"])
def test_a_whole_shard_costs_one_request(bucket, web, mill, cli, tmp_path, work):
    remote = bucket.upload(web, "web")
    if work == "re-chunk":
        assert sorted(texts(mill(remote, tokenizer=None, max_target_length=24))) == sorted(documents(300))
    else:
        assert cli(work, remote, *(["--to", "tfds", "--output", tmp_path / "x"] if work == "export" else []))[0] == 0
    assert len(bucket.reads(".array_record")) == summary(web)["shards"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.jsonl.gz"])
@pytest.mark.parametrize("pattern", ["raw", "raw/*", "raw/{}"])
@pytest.mark.slow
def test_an_object_that_the_store_would_decompress_is_refused_and_the_remedy_works(bucket, mill, name, pattern):
    content = gzip.compress(b'{"text": "the mill"}')
    bucket.objects[f"raw/{name}"] = content
    bucket.describe = lambda info, is_listing: info | {"contentEncoding": "gzip"}
    with pytest.raises(UsageError, match=f"{name} is stored with Content-Encoding: gzip.*clear-content-encoding"):
        mill("gs://bucket/" + pattern.format(name))
    bucket.objects, bucket.describe = {"raw/a.jsonl.gz": content}, lambda info, is_listing: info
    assert texts(mill("gs://bucket/raw")) == ["the mill"]


def test_any_server_that_decompresses_unasked_is_noticed(mill, tmp_path):
    content = gzip.compress(write_jsonl(tmp_path / "a", documents(50)).read_bytes())
    with (
        serving(
            lambda _, path, *__: (200, {"Content-Encoding": "gzip"}, content) if path == "/a.jsonl" else failure(404)
        ) as url,
        pytest.raises(UsageError, match="Content-Encoding"),
    ):
        mill(f"{url}/a.jsonl")


def test_a_bucket_whose_listings_have_no_checksums_works_however_its_files_are_named(bucket, mill, tmp_path):
    bucket.describe = lambda info, is_listing: {k: v for k, v in info.items() if not (is_listing and k == "crc32c")}
    settings = {"output": tmp_path / "out", "append": True}
    bucket.objects["raw/a.jsonl"] = b'{"text": "a"}'
    mill("gs://bucket/raw", **settings)
    bucket.objects["raw/b.jsonl"] = b'{"text": "b"}'
    mill(("gs://bucket/raw/a.jsonl", "gs://bucket/raw/b.jsonl"), **settings)
    assert texts(mill("gs://bucket/raw/*.jsonl", **settings)) == ["a", "b"]
    bucket.objects["raw/a.jsonl"] = b'{"text": "c"}'
    with pytest.raises(UsageError, match="a.jsonl has changed"):
        mill("gs://bucket/raw", **settings)


REFUSALS = [
    (401, "Anonymous caller", "no valid credentials.*gcloud auth"),
    (403, "No access", "access is denied.*Grant"),
    (429, "Slow down", "limits our rate.*Try again later"),
    (502, "Bad gateway", r"the store is failing \(502"),
    (503, "Backend error", r"the store is failing \(503.*Try again later"),
    (400, "Bucket is a requester pays bucket but no user project provided.", "requester pays.*FSSPEC_GS="),
]


@pytest.mark.parametrize(("status", "said", "message"), REFUSALS)
def test_every_request_gives_a_refusals_cause_and_remedy(monkeypatch, tmp_path, status, said, message):
    async def at_once(seconds):
        """gcsfs waits half a minute between its own retries."""

    monkeypatch.setattr(gcsfs.retry, "asyncio", type("Impatient", (), {"sleep": at_once}))
    (local := tmp_path / "file").write_text("a")
    requests = [storage.read, storage.exists, storage.is_file, storage.listing, storage.glob, storage.remove]
    requests += [
        lambda p: storage.read_range(p, 0, 1),
        lambda p: storage.write(p, b"a"),
        lambda p: storage.publish(local, p),
    ]
    with as_cloud_storage(lambda *_: failure(status, said)):
        for request in requests:
            with pytest.raises(StorageError, match=f"Cannot .* gs://bucket/a: .*{message}"):
                request("gs://bucket/a")


@pytest.mark.parametrize("line", ["inspect {}", "verify {}", "prepare --input {} --output x --max-target-length 8"])
@pytest.mark.slow
def test_the_command_says_it_in_one_line(line, tmp_path):
    with as_cloud_storage(lambda *_: failure(401, "Anonymous caller")):
        done = command(*line.format("gs://bucket/a").split(), cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "no valid credentials" in done.stderr


def test_a_shard_that_is_refused_is_not_reported_as_damage(bucket, web, cli):
    remote = bucket.upload(web, "web")
    bucket.fault = lambda name: failure(403) if ".array_record" in name else None
    status, output, errors = cli("verify", remote)
    assert (status, len(errors.splitlines())) == (1, 1)
    assert "access is denied" in errors
    assert not re.search("damaged|missing|--repair", output + errors)


def test_a_web_server_that_serves_no_ranges_is_read_whole(mill, tmp_path):
    content = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "more": "x" * 30_000} for text in documents(50)])
    whole = 200, {"ETag": "1"}, content.read_bytes()
    with serving(lambda method, path, *_: whole if path == "/a.jsonl" else failure(404)) as url:
        assert texts(mill(f"{url}/a.jsonl")) == documents(50)
