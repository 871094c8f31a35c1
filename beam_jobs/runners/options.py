"""Beam's own options, as a user gives them beside the recipe's flags."""

import argparse
import difflib
import re
from collections.abc import Sequence
from functools import partial

from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import flag
from shard_format import UsageError


def parse_options(beam_args: Sequence[str]) -> PipelineOptions:
    """Parses the options, and refuses an unknown one. Beam would only warn, so a mistyped flag would pass unseen."""
    options = PipelineOptions(list(beam_args))
    has_job_server = re.search("flink|spark|portable", runner_name(options))  # which declares options of its own
    if beam_args and not has_job_server:
        options.get_all_options(add_extra_args_fn=partial(_refuse_unknown, beam_args))
    return options


def runner_name(options: PipelineOptions) -> str:
    return str(options.view_as(StandardOptions).runner or "").lower()


def _refuse_unknown(beam_args: Sequence[str], parser: argparse.ArgumentParser) -> None:
    """Raises `UsageError` for the first argument that Beam's parser of all its options does not know."""
    parser.prog = "tokenmill"
    _, unknown = parser.parse_known_args(beam_args)
    if not unknown:
        return
    name = unknown[0].partition("=")[0]
    if not name.startswith("-"):
        raise UsageError(f"{name} belongs to no flag. Quote a glob, or give --input once for each path.")
    similar = difflib.get_close_matches(name, map(flag, BaseRecipe.model_fields), 1)
    hint = f" Try {similar[0]}." if similar else ""
    raise UsageError(f"{name} is neither a tokenmill flag nor a Beam option.{hint}")
