"""`--mask-pii`: what is masked and what stays, and that nothing unmasked is stored."""

import ipaddress
import json
import random
from itertools import product
from pathlib import Path

import duckdb
import pytest

from beam_jobs.curation.mask_pii.stage import MaskPii, masked
from beam_jobs.document import Text
from shard_format import UsageError
from shard_format.reasons import Note
from shard_format.rules import Rules
from tests.curation.helpers import as_documents, kept_ids, numbered, prose
from tests.fixtures import chat, masked_texts, segments, summary, texts, write_jsonl

EMAIL, IPV4, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"
PLACES = [
    "{}",
    "Write to {}.",
    "<{}>, ({})",
    "'{}' \"{}\"",
    "请联系{}谢谢",
    "連絡先：{}です",
    "{}으로",
    "a\n{}\n",
    "x={};",
]
SECRETS = {
    EMAIL: [
        *("ann@mill.org", "A.Lee+news@Mail.Mill.co.uk", "ANN@MILL.ORG", "o'neil_7@163.com", "ann@example.org"),
        *("jürgen@bücher.de", "иван@почта.рф", "ann@xn--bcher-kva.xn--p1ai", "git@mill.dev", "a" * 99 + "@mill.io"),
        *(
            "محمد@gmail.com",
            "राम@gmail.com",
            "zhang@例子.com",
            "ann@self.com",
            "o’brien@mill.org",
            "ann\\_lee@mill.org",
        ),
    ],
    IPV4: ["8.8.8.8", "1.2.3.4", "93.184.216.34", "172.32.0.1", "100.128.7.0"],
    IPV6: ["2606:4700:4700::1111", "2A00:1450:4001:81B:0:0:0:200E", "2a02:6b8::2:242", "2001:4860::8.8.8.8"],
}


@pytest.mark.parametrize(("stand_in", "secret"), [(key, each) for key, own in SECRETS.items() for each in own])
def test_an_address_is_masked_wherever_it_stands(stand_in, secret):
    for place in PLACES:
        assert masked(place.replace("{}", secret)) == place.replace("{}", stand_in)
        as_json = json.dumps({"to": place.replace("{}", secret)})
        if secret.partition("@")[2].isascii() and "\\" not in secret:
            assert json.loads(masked(as_json)) == {"to": place.replace("{}", stand_in)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mailto:ann@mill.org?cc=bo@mill.org", f"mailto:{EMAIL}?cc={EMAIL}"),
        ("See...ann@mill.org.Then ann@mill.orgThanks", f"See...{EMAIL}.Then {EMAIL}Thanks"),
        ("ann@mill.org:hunter2 ann@mill.org(Ann)", f"{EMAIL}:hunter2 {EMAIL}(Ann)"),
        ("/u?to=ann%40mill.org&x ann＠mill.jp", "/u?to=email%40example.com&x email＠example.com"),
        ("张三@163.com 请您联系欧阳小明@163.com，用户@例子.中国", f"{EMAIL} 请您联系{EMAIL}，{EMAIL}"),
        ("_ann@mill.studio_ ann@mill.online(work) ann@mill.farm(work)", f"_{EMAIL}_ {EMAIL}(work) {EMAIL}(work)"),
        ("http://ann.lee@gmail.com a@b.co ann@x.farm", f"http://{EMAIL} {EMAIL} {EMAIL}"),
        *((f"ann{sign}mill.org", f"email{sign}example.com") for sign in ("\\@", "&#64;", "&#x40;", "\\u0040")),
        *((f"{words} 93.184.216.34", f"{words} {IPV4}") for words in ("host kernel:", "DHCP release", "běží v")),
        ("93.184.216.34.443 > 81.2.69.142.51234: 8.8.8.8.53 > ", f"{IPV4}.443 > {IPV4}.51234: {IPV4}.53 > "),
        *((f"~$ 104.244.142.193{rest}", f"~$ {IPV4}{rest}") for rest in (",-,-,[10/Oct]", ",-", " kr Seoul")),
        ("5.189.130.200 Mozilla 5.189.130.200,12", f"{IPV4} Mozilla {IPV4},12"),
        ("http://8.8.8.8:80/x root@8.8.4.4 8.8.8.0/24", f"http://{IPV4}:80/x root@{IPV4} {IPV4}/24"),
        ("1.1.1.1-9.9.9.9 ip.addr==8.8.8.8 IP8.8.8.8", f"{IPV4}-{IPV4} ip.addr=={IPV4} IP{IPV4}"),
        ("93.184.216.34 Mozilla\n5.9.1.2 GET /\nserver 8.8.8.8", f"{IPV4} Mozilla\n{IPV4} GET /\nserver {IPV4}"),
        ("[2606:4700::1]:443 IPv6:2606:4700::1 ::ffff:8.8.8.8", f"[{IPV6}]:443 IPv6:{IPV6} ::ffff:{IPV4}"),
    ],
)
def test_only_the_address_goes(text, expected):
    assert masked(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "git@github.com:a/b.git git@git.mill.org:team/repo ssh -T git@github.com scp a me@host.org:/tmp",
        "ssh://root@host.org postgres://me:pw@db.mill.org/x https://medium.com/@ann.lee",
        "logo@2x.png icon@3x.min.webp react@18.2.0 a@1.0.0-rc.min getty@tty1.service me@localhost 5@3.50",
        "@app.route('/')\n+@pytest.mark.slow\n'\\n@torch.no_grad()' x@self.weight q@k.transpose(0, 1) a@b.T a @ b.com",
        "10.0.0.1 192.168.1.1 172.31.0.1 127.0.0.1 0.0.0.0 255.255.255.0 169.254.1.1 203.0.113.9 224.0.0.251",
        'v1.2.3.4 version 1.2.3.4 Version: 10.2.3.4 AssemblyVersion("4.1.2.3") Chrome/120.0.0.0 版本1.2.3.4',
        "lib==1.2.3.4 lib-1.2.3.4.tar.gz 1.2.3.4rc1 1.3.6.1.4.1 01.02.03.04 1.2.3.456 999.1.1.1",
        "see Section 3.2.1.4 and § 4.1.1.2, A.1.2.3.4, 第3.2.1.4节, EC 1.1.1.1\n3.2.1.4 Results\n## 2.1.1.1. Ответ",
        "::1 fe80::1 fd00:2001:1::5 2001:db8::7 2001:db8:2001:1::7 2606:4700::/32 std::abs x[2048::2] 12:30:45",
        "1.234.111.222 Einwohner, 2.100.150.200 €, Rp 1.250.100.100, opencv==4.10.0.84 1.3.6.1.4",
        "R$ 2.100.150.200, $2.100.150.200, 2.100.150.200,- EUR x@self.wq",
        "A@B.dot(c) a@np.eye(3) X.T@X.values q@k.mT pass@1.The 用@app.route和@torch.no_grad https://me@mill.org/a.git",
        "2019:01:02:10:11:12 20:cf:30:aa:bb:cc:dd:ee:ff",
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert masked(text) == text


def test_the_public_addresses_are_those_of_the_standard_library():
    rng = random.Random(0)
    starts = [(first, second) for first in (100, 169, 172, 192, 198, 203) for second in range(256)]
    for first, second in [*starts, *((first, 7) for first in range(256))]:
        address = ipaddress.ip_address(f"{first}.{second}.{rng.choice([2, 3, 100, 113])}.{rng.randrange(1, 256)}")
        assert masked(f"at {address}") == f"at {IPV4 if address.is_global and not address.is_multicast else address}"
    for _ in range(500):
        groups = [f"{rng.randrange(0x2400, 0x2C10):x}", "1f", *rng.choices(["0", "0", "a", "beef"], k=5), "1"]
        address = ipaddress.ip_address(":".join(groups))
        assert masked(f"{address} {address.exploded}") == f"{IPV6} {IPV6}"


def test_masking_again_changes_nothing():
    rng = random.Random(0)
    parts = [
        *"@@..:-_ \n\\'/水Tn1(",
        "&#64;",
        "%40",
        "＠",
        "ann",
        "git",
        "mill.org",
        "a@b.cd",
        "8.8.8.8",
        "2606:4700::1",
        "version",
    ]
    changed = 0
    for _ in range(20_000):
        text = "".join(rng.choices(parts, k=rng.randint(2, 7)))
        once = masked(text)
        assert masked(once) == once, text
        changed += once != text
    assert changed > 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", ["a", "a@", "a.", "a@a.", "1.", "2001:", ":", "a'", "\\u00e9", "\\_", "%40", "git@a.bc", " "]
)
def test_a_long_run_takes_no_quadratic_time(unit):
    """That would be many minutes."""
    run = unit * (200_000 // len(unit))
    assert masked(f"{run * 9}@mill.org {run}@{run} {run} ann@mill.org 8.8.8.8 2606:4700::1").endswith(
        f" {EMAIL} {IPV4} {IPV6}"
    )


def test_the_text_and_the_kept_columns_are_masked_and_counted_once(mill, write_module):
    write_module("only_text.py", "def f(record):\n    return {'text': record['text']}\n")
    pages = ["Ask ann@mill.org.", "Ask bo@mill.org.", "Ping 8.8.8.8.", "Nothing."]
    records = [{"id": f"u{n}@mill.org", "text": text, "meta": {"copy": [text]}} for n, text in enumerate(pages)]
    for formatter in (None, "only_text:f"):
        settings = {"keep_columns": "text,meta", "id_column": "id", "dedup": "exact", "formatter": formatter}
        dataset = mill(records, mask_pii=True, where="meta.copy[1] <> 'Nothing.'", **settings)
        expected = [f"Ask {EMAIL}.", f"Ping {IPV4}."]
        assert texts(dataset) == expected
        assert [each.columns for each in segments(dataset)] == [{"text": t, "meta": {"copy": [t]}} for t in expected]
        assert [each.id for each in segments(dataset)] == ["u0@mill.org", "u2@mill.org"]
        assert summary(dataset)["noted"] == {Note.EMAIL_MASKED: 2, Note.IP_MASKED: 1}


def test_keys_and_text_in_bytes_are_masked_and_the_given_record_stays_as_it_was():
    def record(address):
        return {"by": {address: 1}, "html": f"<p>{address}".encode(), "image": b"\xff ann@mill.org"}

    given, (document,) = record("ann@mill.org"), as_documents([Text("A page.")])
    document.columns = document.raw = given
    MaskPii(mask_pii=True).load(b"[]", Rules(add_bos=False, add_eos=True, reads_ids=False))([document])
    assert document.columns == document.raw == record(EMAIL) and given == record("ann@mill.org")


def test_a_holdout_key_still_tells_records_apart(mill):
    records = numbered({"text": f"Post {n}.", "author": f"user{n}@mill.org"} for n in range(40))
    settings = {"holdout_fraction": 0.5, "holdout_key": "author"}
    assert texts(mill(records, mask_pii=True, **settings)) == texts(mill(records, **settings))


@pytest.mark.slow
def test_a_corpus_and_its_report_hold_nothing_unmasked(cli, tmp_path):
    record = {"text": "Ask ann@mill.org.", "title": "ann@mill.org", "url": "http://a.example/?u=ann%40mill.org"}
    source, corpus = write_jsonl(tmp_path / "in.jsonl", [record]), tmp_path / "corpus"
    assert cli("curate", "--input", source, "--output", corpus, "--mask-pii")[0] == 0
    (row,) = duckdb.sql(f"SELECT text, title, url FROM '{corpus}/data/**/*.parquet'").fetchall()
    assert row == (f"Ask {EMAIL}.", EMAIL, "http://a.example/?u=email%40example.com")
    assert cli("report", corpus, "--output", tmp_path / "report.html")[0] == 0
    assert "mill.org" not in (tmp_path / "report.html").read_text()


def test_masking_hides_no_benchmarks_item(mill, tmp_path):
    question = "Which network holds the hosts 93.184.216.34 and 93.184.216.200, and how large is it?"
    others = [{"question": f"{prose(seed, 16)[:-1]}?"} for seed in range(5)]
    benchmark = write_jsonl(tmp_path / "quiz.jsonl", [{"question": question}, *others])
    records = numbered([f"{prose(10)} {question} {prose(11)}", prose(12)])
    assert kept_ids(mill(records, decontaminate=benchmark, id_column="id")) == [1]
    assert kept_ids(mill(records, mask_pii=True, decontaminate=benchmark, id_column="id")) == [1]


def test_a_dropped_record_is_shown_masked(mill, cli, tmp_path):
    dataset = mill(numbered(["Ask ann@mill.org.", "Nothing."]), mask_pii=True, where="id > 0")
    assert cli("report", dataset, "--text", "--output", tmp_path / "report.html")[0] == 0
    for shown in (cli("dropped", dataset, "--text")[1], (tmp_path / "report.html").read_text()):
        assert f"Ask {EMAIL}" in shown and "mill.org" not in shown


EVERYTHING = (
    "{{ tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def agent(address):
    call = {"type": "function", "function": {"name": "send", "arguments": json.dumps({"to": f"Ann\n{address}"})}}
    turns = [{"role": "system", "content": f"You serve {address}."}, {"role": "user", "content": f"I am {address}."}]
    turns += [{"role": "assistant", "content": "", "reasoning_content": f"So {address}.", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": f"Sent to {address}."}]
    return turns, [{"type": "function", "function": {"name": "send", "description": f"Sends as {address}."}}]


@pytest.mark.parametrize("task", ["sft", "dpo", "prompts"])
def test_a_chat_gives_the_rows_that_a_masked_file_gives(mill, tmp_path, task):
    def rows(address, **settings):
        (turns, tools), answer = agent(address), {"role": "assistant", "content": f"Done, {address}."}
        record = {"messages": [*turns, answer]} | ({"answer": address} if task == "prompts" else {})
        if task == "dpo":
            record = {"prompt": turns, "chosen": [answer], "rejected": [answer | {"content": f"No, {address}."}]}
        settings |= {"keep_answers": True} if task == "prompts" else {}
        dataset = mill([record | {"tools": tools}], task=task, max_target_length=2048, chat_template=path, **settings)
        return [shard.read_bytes() for shard in Path(dataset).glob("shards/*")]

    (path := tmp_path / "all.jinja").write_text(EVERYTHING)
    assert rows("ann@mill.org", mask_pii=True) == rows(EMAIL) != rows("ann@mill.org")


@pytest.mark.slow
def test_a_users_stage_sees_only_masked_turns_and_columns(mill, write_module):
    code = "class Quote:\n    def __call__(self, documents):\n        for d in documents:\n"
    write_module("quote.py", code + "            d.turns[1]['content'] += d.columns['messages'][0]['content']\n")
    dataset = mill(
        [chat("ann@mill.org", "You said ")], task="sft", mask_pii=True, stage="quote:Quote", max_target_length=99
    )
    assert f"You said {EMAIL}" in masked_texts(dataset)[0]


def test_token_ids_are_refused(mill):
    with pytest.raises(UsageError, match="--mask-pii edits text, and these inputs are token ids"):
        mill([{"input_ids": [1, 2, 3]}], columns="input_ids", mask_pii=True)


@pytest.mark.parametrize("invisible", "\xad\u200b\u200d\u200e\u2060\ufeff")
def test_what_nobody_sees_hides_no_address_and_stays_elsewhere(invisible):
    rng = random.Random(invisible)
    for address, stand_in in (("ann.lee@mill-town.org", EMAIL), ("93.184.216.34", IPV4), ("2606:4700::1111", IPV6)):
        around = f"so{invisible}ft {invisible}{{0}}{invisible}, {{0}} hy{invisible}phen"
        for _ in range(50):
            hidden = address[0] + "".join(invisible * rng.choice([0, 0, 1, 2]) + each for each in address[1:])
            assert masked(around.format(hidden)) == masked(around.format(stand_in)) == around.format(stand_in)
            assert masked({hidden: hidden}) == {stand_in: stand_in}
    assert masked(f"host{invisible}93.184.216.34") == f"host{invisible}{IPV4}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ann@mill.org\u200bbob@farm.com", f"{EMAIL}\u200b{EMAIL}"),
        ("\u202aann@mill.org\u202c\u202abob@farm.com\u202c", f"\u202a{EMAIL}\u202c\u202a{EMAIL}\u202c"),
        ("برای\u200cاطلاعات\u200eann@mill.org", f"برای\u200cاطلاعات\u200e{EMAIL}"),
        ("تابعونا\u200e@mill.town", "تابعونا\u200e@mill.town"),
        ("2606:4700::1111\u200bbob@farm.com", f"{IPV6}\u200b{EMAIL}"),
        ("42.\u200b8.8.4.4", f"42.\u200b{IPV4}"),
    ],
)
def test_what_nobody_sees_may_also_part_an_address_from_its_neighbour(text, expected):
    assert masked(text) == masked(expected) == expected


def test_no_part_is_left_of_two_addresses_that_only_such_a_character_parts():
    addresses = ["ann@mill.org", "ann%40mill.org", "ann&#64;mill.org", "93.184.216.34", "2606:4700::1111"]
    for pair in product(addresses, repeat=2):
        text = masked("\u200e".join(pair))
        assert not any(part in text for part in ("ann", "mill", "93", "34", "2606", "1111")), pair
