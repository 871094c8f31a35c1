"""Feeds tokenmill's stages from a PCollection of your own, after a filter of your own.

python examples/own_pcollection.py 'notes/*.txt' out/notes openai-community/gpt2
"""

import sys

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs import BatchRecords, CommitDataset, Pack, Recipe, TokenizeAndChunk, WriteShards, launch


def main(pattern: str, output: str, tokenizer: str, *beam_args: str) -> None:
    job = launch(Recipe(output=output, tokenizer=tokenizer, max_target_length=512))
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_args])) as pipeline:
        (
            pipeline
            | beam.io.ReadFromText(pattern)
            | "KeepSentences" >> beam.Filter(lambda line: len(line.split()) >= 5)
            | BatchRecords(job)
            | TokenizeAndChunk(job)
            | Pack(job)
            | WriteShards(job)
            | CommitDataset(job)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
