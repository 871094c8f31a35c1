"""These tests run many tiny jobs. What each would repeat, and none of them is about, is done once or not at all."""

import os
import threading

import pytest
from apache_beam.transforms import core

from beam_jobs.tokenizer import audited, huggingface

_FETCHED, _ENGINES = {}, {}


@pytest.fixture(autouse=True)
def quick_jobs(monkeypatch, tokenizer):
    fetch, first_agreeing_engine = huggingface._fetch, audited._first_agreeing_engine

    def fetched_once(name, *arguments):
        if name != str(tokenizer):
            return fetch(name, *arguments)
        if arguments not in _FETCHED:
            _FETCHED[arguments] = fetch(name, *arguments)
        return _FETCHED[arguments]

    def probed_once(reference, for_chats):
        key = reference.engine_model(), tuple(reference.markers.items()), for_chats, threading.get_ident()
        if key not in _ENGINES:
            _ENGINES[key] = first_agreeing_engine(reference, for_chats)
        return _ENGINES[key]

    monkeypatch.setattr(huggingface, "_fetch", fetched_once)
    monkeypatch.setattr(audited, "_first_agreeing_engine", probed_once)
    monkeypatch.setattr(core, "_check_fn_use_yield_and_return", lambda _: False)  # it parses each DoFn's source
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test cuts the power
