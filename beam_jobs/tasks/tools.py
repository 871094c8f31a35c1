"""What a worker loads once, and every task uses."""

import os

from beam_jobs.chat.encoding import ChatEncoder
from beam_jobs.chat.formatting import Formatter
from beam_jobs.chat.markers import Markers
from beam_jobs.job import Job
from beam_jobs.recipe import Engine, Task
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer


class Tools:
    def __init__(self, job: Job, saved: SavedTokenizer | None = None, engine: Engine | None = None) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")  # there is a worker for each core
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.job, recipe = job, job.recipe
        saved = saved or SavedTokenizer.load(job.root, job.tokenizer)
        for_chats = recipe.task is not Task.PRETRAIN
        engine = engine or (Engine.REFERENCE if job.reads_ids else recipe.engine)
        self.tokenizer = AuditedTokenizer(saved.reference(for_chats=for_chats), engine, for_chats=for_chats)
        if for_chats:
            markers = Markers(self.tokenizer.reference, trust_content=recipe.trust_content)
            self.formatter = Formatter(recipe, saved, markers)
            self.encoder = ChatEncoder(job, self.tokenizer, markers)
