"""Beam's own options, as a user gives them beside the recipe's flags."""

import difflib
import re
from collections.abc import Sequence

from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions, _BeamArgumentParser

from beam_jobs.recipe import Recipe, flag
from shard_format import UsageError


def parse_options(beam_args: Sequence[str]) -> PipelineOptions:
    """Beam only warns of an option that it does not know, and then a mistyped flag would pass unseen."""
    options = PipelineOptions(list(beam_args))
    if re.search("flink|spark|portable", options.view_as(StandardOptions).runner or "", re.IGNORECASE):
        return options  # their job servers declare options of their own
    parser = _BeamArgumentParser(prog="tokenmill", conflict_handler="resolve")
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    if unknown := parser.parse_known_args(beam_args)[1]:
        name = unknown[0].partition("=")[0]
        if not name.startswith("-"):
            raise UsageError(f"{name} belongs to no flag. Quote a glob, or give --input once for each path.")
        near = difflib.get_close_matches(name, map(flag, Recipe.model_fields), 1)
        raise UsageError(f"{name} is neither a tokenmill flag nor a Beam option." + "".join(f" Try {n}." for n in near))
    return options
