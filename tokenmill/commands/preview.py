"""Show the first records of a recipe, tokenized and masked. Writes nothing, and starts no job."""

import argparse
from itertools import islice

from shard_format import UsageError

EXAMPLE = """\
# See which tokens of the first chat would be trained.
tokenmill preview --task sft --input data/chats.jsonl --records 1 \\
    --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --max-target-length 512
"""


def declare(parser: argparse.ArgumentParser) -> None:
    from tokenmill.recipe_flags import declare_recipe

    declare_recipe(parser)
    parser.usage = (parser.usage or "").replace(" --output DIR", "")
    parser.epilog = "Flags override the recipe file."
    parser.add_argument("--records", type=int, default=3, metavar="N", help="How many to show. Default: 3.")
    parser.add_argument("--show-tokens", action="store_true", help="End each token with ¦.")


def run(options: argparse.Namespace) -> int:
    from tokenmill.recipe_flags import recipe_from

    recipe, rest = recipe_from(options, output="preview")
    if rest or options.records < 1:
        raise UsageError(f"preview does not take {' '.join(rest) or '--records below 1'}.")

    from beam_jobs.dry_run.preview import Preview
    from tokenmill.views.segments import LEGEND, print_record
    from tokenmill.views.summary import NO_DUPLICATES_YET, sample_text

    preview = Preview(recipe)
    model = preview.tokenizer.model()
    print(LEGEND)
    status = 0
    for record in islice(preview.records(), options.records):
        print_record(record, preview.layout, model, with_edges=options.show_tokens)
        if record.rejects:
            status = 1
    print(sample_text(preview.usage.bounded(), preview.layout, preview.funnel))
    if recipe.dedup:
        print(NO_DUPLICATES_YET)
    return status
