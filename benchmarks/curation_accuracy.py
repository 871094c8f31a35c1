"""How right curation is on real text: against datatrove's verdicts, and against Jaccard similarity by brute force."""

import gzip
import json
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean

from resiliparse.extract.html2text import extract_plain_text

from beam_jobs.curation.language.codes import ENGLISH, UNDETERMINED, code_of
from beam_jobs.curation.language.detector import detect, model
from beam_jobs.curation.quality.rules import LINE_RULE, RULES, LineRule, RuleSet
from beam_jobs.curation.quality.stage import Quality
from beam_jobs.document import Document, Text
from benchmarks import corpora, translations
from benchmarks.measuring import GPT2, Result, fresh, peer, prepare
from shard_format.rows.places import Place
from shard_format.rules import QUALITY_BY_LANGUAGE, Rules
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import DropLists

_WORD = re.compile(r"[\u3005-\u30ff\u3400-\u9fff]|[^\W_\u3005-\u30ff\u3400-\u9fff]+")
_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")
_THREE_SETS = ("gopher", "repetition", "fineweb")
_COMPARED = {"deu_Latn": "German", "fra_Latn": "French", "rus_Cyrl": "Russian", "arb_Arab": "Arabic"}
_COMPARED |= {"cmn_Hani": "Chinese", "tha_Thai": "Thai"}

Shingles = frozenset[int]


def _saved(texts: list[str]) -> Path:
    file = fresh("sample") / "texts.jsonl"
    file.parent.mkdir()
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def judged(texts: Sequence[str], rule_sets: Sequence[str], thresholds: Mapping[str, object] = {}) -> list[Document]:
    documents = [Document(Place(0, number), {}, {}, example=Text(text)) for number, text in enumerate(texts)]
    stage = Quality(quality=rule_sets, quality_thresholds=thresholds)
    stage.load(b"", Rules(False, True, False, quality_rule=QUALITY_BY_LANGUAGE))(documents)
    return documents


def _kept(texts: Sequence[str], rule_sets: Sequence[str], thresholds: Mapping[str, object] = {}) -> list[bool]:
    given = {**thresholds, LINE_RULE: "fineweb"} if RuleSet.C4 in rule_sets else thresholds
    return [each.problem is None for each in judged(texts, rule_sets, given)]


def _same(ours: Sequence[object], theirs: Sequence[object]) -> float:
    return 100 * fmean(first == second for first, second in zip(ours, theirs, strict=True))


def _against_datatrove(name: str, texts: list[str], settings: object = None) -> Iterator[Result]:
    file = _saved(texts)
    file.with_name("settings.json").write_text(json.dumps(settings))
    theirs = peer("peers", "datatrove_quality", file, *[file.with_name("settings.json")] * bool(settings)).json
    shares = {key: _same(_kept(texts, [key]), kept) for key, kept in theirs["sets"].items()}
    by_all = [all(verdicts) for verdicts in zip(*(theirs["sets"][key] for key in _THREE_SETS), strict=True)]
    shares["the three"] = _same(ours := _kept(texts, _THREE_SETS), by_all)
    detail = ", ".join(f"{key} {share:.1f}%" for key, share in shares.items())
    detail += f"; of {len(texts):,} it keeps {sum(by_all):,}, and we {sum(ours):,}"
    yield Result(f"the same verdict on {name}, at worst", "datatrove", min(shares.values()), "%", detail)

    shares = {}
    for key, kept in theirs["rules"].items():
        rule_set, rules = key.split()
        others = dict.fromkeys(RULES[RuleSet(rule_set)].keys() - set(rules.split(",")))
        shares[f"`{rules}`, which drops {kept.count(False):,} there,"] = _same(_kept(texts, [rule_set], others), kept)
    worst = sorted(shares, key=shares.__getitem__)
    detail = f"{sum(share == 100 for share in shares.values())} of {len(shares)} agree on all; "
    detail += "; ".join(f"{key} {shares[key]:.1f}%" for key in worst[:3])
    yield Result(f"each rule alone on {name}, at worst", "datatrove", shares[worst[0]], "%", detail)

    off = dict.fromkeys(RULES[RuleSet.C4])
    shares = {
        key: _same([each.text for each in judged(texts, ["c4"], off | {LINE_RULE: key})], left)
        for key, left in theirs["lines"].items()
    }
    if shares:
        detail = ", ".join(f"`{key}` {share:.1f}%" for key, share in shares.items())
        yield Result(f"the same text after c4 on {name}, at worst", "datatrove", min(shares.values()), "%", detail)


def _with_junk(pages: list[str]) -> list[str]:
    """Adds for each page one of: its start, a menu of its phrases, a line many times, or some lines twice."""
    rng, junk = random.Random(0), []
    for page in pages:
        lines, width = page.split("\n"), rng.randrange(6, 30)
        menu = "\n".join(page[start : start + width].strip() for start in range(0, len(page), width))
        kinds = [page[: rng.randrange(50, 500)], menu, f"{lines[0][:80]} " * 20, "\n".join(lines + lines[: width // 5])]
        junk.append(rng.choice(kinds))
    return pages + junk


def quality(size: int = 1500) -> Iterator[Result]:
    english = [text for text in corpora.texts(corpora.prose()) if text.isascii() and 2000 < len(text) < 30_000]
    yield from _against_datatrove("C4", corpora.c4()[:size])
    yield from _against_datatrove("documentation", random.Random(1).sample(english, size))
    lines = (corpora.samples() / "crawl/fineweb2_thresholds.jsonl").read_text().splitlines()
    for settings in (each for each in map(json.loads, lines) if each["language"] in _COMPARED):
        code = code_of(settings["language"])
        pages = (translations.manuals().get(code, []) + translations.declarations()[code])[: size // 5]
        yield from _against_datatrove(f"{_COMPARED[settings['language']]} and its junk", _with_junk(pages), settings)


def languages() -> Iterator[Result]:
    """Whether each page's language is found, and whether the rules keep as much of it as of English."""
    known = set(model().codes) - {UNDETERMINED}
    sources = {"manuals": translations.manuals(), "the declaration of human rights": translations.declarations()}
    yield Result("English found in C4", "its labels", _same_language(corpora.c4(), ENGLISH), "%", "")
    for name, source in sources.items():
        pages = {code: own for code, own in source.items() if code in known}
        about = f"{sum(map(len, pages.values())):,} pages in {len(pages)} languages"
        found = {code: _same_language(own, code) for code, own in pages.items()}
        yield Result(f"languages found in {name}", "its labels", fmean(found.values()), "%", _lowest(about, found))
        kept = {code: 100 * fmean(_kept(own, _THREE_SETS)) for code, own in pages.items()}
        about = f"English {kept[ENGLISH]:.0f}%, Chinese {kept['zh']:.0f}%, Japanese {kept['ja']:.0f}%"
        yield Result(f"kept of {name}, in the mean language", "all", fmean(kept.values()), "%", _lowest(about, kept))


def _same_language(pages: list[str], code: str) -> float:
    return 100 * fmean(found == code for found, _ in detect(pages))


def _lowest(about: str, shares: dict[str, float]) -> str:
    lowest = sorted(shares, key=shares.__getitem__)[:5]
    return f"{about}; the lowest are " + ", ".join(f"{code} {shares[code]:.0f}%" for code in lowest)


def boilerplate() -> Iterator[Result]:
    """What `c4` leaves of the whole text of real pages, in runs of four words, against their labelled articles."""
    folder = corpora.samples() / "crawl"
    labels, pages = json.loads((folder / "ground-truth.json").read_text()), {}
    for file in sorted((folder / "articles").iterdir()):
        html = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        text = extract_plain_text(html.decode(errors="replace"), list_bullets=False, alt_texts=False)
        pages[text] = _runs(labels[file.name.partition(".")[0]]["articleBody"])
    for rule in LineRule:
        cleaned = judged(list(pages), ["c4"], {LINE_RULE: rule})
        kept, removed = [], []
        for (whole, article), left in zip(pages.items(), (_runs(each.text) for each in cleaned), strict=True):
            own, rest = _runs(whole) & article, _runs(whole) - article
            kept += [len(left & own) / len(own)] if own else []
            removed += [len(rest - left) / len(rest)] if rest else []
        detail = f"and {fmean(removed):.0%} of the rest is removed, on {len(pages)} pages"
        yield Result(f"of an article kept by c4's `{rule}`", "its labels", 100 * fmean(kept), "%", detail)


def _runs(text: str) -> set[tuple[str, ...]]:
    words = _WORD.findall(text)
    return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}


def _shingles(text: str) -> Shingles:
    words = _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text)).casefold())
    return frozenset(hash(tuple(words[start : start + 5])) for start in range(len(words) - 4))


def _jaccard(first: Shingles, second: Shingles) -> float:
    shared = len(first & second)
    return shared / max(1, len(first) + len(second) - shared)


def _pairs_from(sets: list[Shingles], least: float) -> set[tuple[int, int]]:
    """Finds every pair that is this similar. Such a pair must share one of each side's rarest few shingles."""
    counts = Counter(shingle for each in sets for shingle in each)
    holders = defaultdict(list)
    for number, each in enumerate(sets):
        rarest_first = sorted(each, key=lambda shingle: (counts[shingle], shingle))
        for shingle in rarest_first[: int(len(each) * (1 - least)) + 2]:
            if counts[shingle] > 1:
                holders[shingle].append(number)
    candidates = {pair for numbers in holders.values() for pair in combinations(numbers, 2)}
    return {pair for pair in candidates if _jaccard(sets[pair[0]], sets[pair[1]]) >= least}


def recall() -> Iterator[Result]:
    """The prose, and the kernel's device trees, many of which are edited copies of others."""
    texts = [*corpora.texts(corpora.prose()), *(text for text in corpora.texts(corpora.large()) if "/dts-v1/;" in text)]
    texts = list(dict.fromkeys(texts))
    _, dataset = prepare(_saved(texts), GPT2, "--dedup=near")
    lists = DropLists(Snapshot.open(dataset))
    duplicates = (each for each in lists.with_matches(lists.all()) if each.kept)
    matches = {each.record.source.record - 1: each.kept.source.record - 1 for each in duplicates}
    sets = list(map(_shingles, texts))

    alike = _pairs_from(sets, 0.9)
    missed = [pair for pair in alike if matches.keys().isdisjoint(pair)]
    detail = f"{len(missed)} of {len(alike):,} pairs are both kept, in {len(texts):,} documents"
    yield Result("pairs from 0.9 that lose a record", "brute force", 100 - 100 * len(missed) / len(alike), "%", detail)
    true = sorted(_jaccard(sets[dropped], sets[kept]) for dropped, kept in matches.items() if sets[dropped])
    false_drops = sum(1 for each in true if each < 0.6)
    detail = (
        f"of {len(true):,}; the least similar is {true[0]:.2f}, with {sum(each < 0.75 for each in true)} under 0.75"
    )
    yield Result("drops below 0.6", "brute force", 100 * false_drops / len(true), "%", detail)
