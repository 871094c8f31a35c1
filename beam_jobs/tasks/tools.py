"""What a worker loads once, and every task uses."""

import os
from collections.abc import Callable
from typing import Any

from beam_jobs.job import Job
from beam_jobs.recipe import Engine
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer

# record -> (example, its content). The content gives the example's size, and is what a held-out split hashes.
Extractor = Callable[[dict[str, Any]], tuple[Any, str | bytes]]


class Tools:
    def __init__(self, job: Job, saved: SavedTokenizer | None = None) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")  # there is a worker for each core
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.job = job
        saved = saved or SavedTokenizer.load(job.root, job.tokenizer)
        engine = Engine.REFERENCE if job.reads_ids else job.recipe.engine
        self.tokenizer = AuditedTokenizer(saved.reference(), engine, for_chats=bool(saved.template()))
