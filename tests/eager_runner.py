"""Runs a job's own transforms and DoFns with no Beam runner, whose set-up is four fifths of a small job's time.

Elements flow one at a time, as in a fused pipeline. Tests that are marked `on_beam`, those that give Beam an option or
several workers, and those that start `tokenmill` as a process, use Beam itself.
"""

import copy
import pickle
from collections import defaultdict
from itertools import tee
from types import SimpleNamespace

import apache_beam as beam
from apache_beam.transforms.ptransform import _NamedPTransform

from beam_jobs.runners.choice import InProcess

_on_beam = InProcess.new_pipeline


def new_pipeline(runner, job=None):
    has_options = len(runner.beam_args) > 1
    return _on_beam(runner, job) if has_options or job is None else Pipeline()


class Collection:
    windowing = beam.Windowing(beam.window.GlobalWindows())

    def __init__(self, pipeline, elements):
        self.pipeline, self._elements = pipeline, tee(elements, 1)[0]

    def __iter__(self):
        return copy.copy(self._elements)

    def __or__(self, transform):
        transform = transform.transform if isinstance(transform, _NamedPTransform) else transform
        if isinstance(transform, beam.Impulse):
            elements = [b""]
        elif isinstance(transform, beam.ParDo):
            elements = self._processed(transform)
        elif isinstance(transform, beam.Reshuffle):
            elements = self._shuffled()
        elif isinstance(transform, beam.GroupByKey):
            elements = self._grouped()
        else:
            return transform.expand(self)
        self.pipeline.last = Collection(self.pipeline, elements)
        return self.pipeline.last

    def _processed(self, transform):
        sides = [
            (dict if isinstance(side, beam.pvalue.AsDict) else list)(side.pvalue) for side in transform.side_inputs
        ]
        transform.fn.setup()
        for element in self:
            yield from transform.fn.process(element, *sides) or ()

    def _shuffled(self):
        yield from pickle.loads(pickle.dumps(list(self)))

    def _grouped(self):
        groups = defaultdict(list)
        for key, value in self._shuffled():
            groups[key].append(value)
        yield from groups.items()


class Pipeline(Collection):
    options = beam.options.pipeline_options.PipelineOptions([])

    def __init__(self):
        super().__init__(self, ())

    def run(self):
        list(self.last)
        return SimpleNamespace(wait_until_finish=lambda: "DONE")
