"""Spares the tests' thousand small pipelines the introspection that Beam repeats, which is half of their time.

The answers are Beam's own. Tests that run `tokenmill` as a process use Beam untouched.
"""

import gc

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import core, userstate


def _remembered(function, key):
    answers = {}

    def call(*arguments):
        if key(*arguments) not in answers:
            answers[key(*arguments)] = function(*arguments)
        return answers[key(*arguments)]

    return call


def install():
    userstate.get_dofn_specs = _remembered(userstate.get_dofn_specs, key=type)
    # All the views of a pipeline's options share one dict of values, and keep it alive.
    PipelineOptions.view_as = _remembered(PipelineOptions.view_as, key=lambda self, kind: (id(self._all_options), kind))
    core._check_fn_use_yield_and_return = _remembered(core._check_fn_use_yield_and_return, key=lambda fn: fn.__code__)
    gc.freeze()
    gc.set_threshold(100_000)
