"""The Flex Template, whose parameters are the recipe's.

`python -m beam_jobs.flex_template` prints its metadata.
"""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

from beam_jobs.recipe import Recipe
from shard_format import TokenmillError

_PARAMETERS = {"recipe": "A YAML recipe on gs://. The other parameters override its keys."} | {
    name: str(field.description)
    for name, field in Recipe.model_fields.items()
    if name != "workers"  # Dataflow's own options decide that
}


def metadata() -> dict[str, Any]:
    """Returns the contents of `deploy/metadata.json`."""
    return {
        "name": "tokenmill prepare",
        "description": "Tokenizes, chunks and packs LLM training data into sharded ArrayRecord.",
        "parameters": [
            {"name": name, "label": name.replace("_", " ").capitalize(), "helpText": text, "isOptional": True}
            for name, text in _PARAMETERS.items()
        ],
    }


def launch_template(arguments: Sequence[str]) -> int:
    """Submits the job, and returns the exit status.

    Dataflow's launcher gives every parameter as `--name=value`, among Beam options that must pass unchanged.
    """
    from beam_jobs.runners.prepare import prepare

    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in _PARAMETERS:
        parser.add_argument(f"--{name}")
    given, beam_args = parser.parse_known_args(arguments)
    settings = {name: value for name, value in vars(given).items() if value != ""}
    path = settings.pop("recipe", None)
    try:
        recipe = Recipe.load(path, **settings) if path else Recipe(**settings)
        prepare(recipe, beam_args, submit_only=True)
    except TokenmillError as error:
        logging.error("tokenmill: %s", error)
        return error.exit_status
    return 0


if __name__ == "__main__":
    json.dump(metadata(), sys.stdout, indent=2)
    print()
