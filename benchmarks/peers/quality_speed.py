"""Prints the MB that the three rule sets judge in a CPU second, by the code in the current folder: 0.2's or today's."""

import json
import os
import sys
import time
from pathlib import Path

sys.path[0] = os.getcwd()

from beam_jobs.curation import quality  # noqa: E402

_SETS, _BLOCK = ["gopher", "repetition", "fineweb"], 2000


def main(corpus: str) -> None:
    texts = [json.loads(line)["text"] for file in sorted(Path(corpus).iterdir()) for line in file.open("rb")]
    if hasattr(quality, "QualityRules"):
        judge = quality.QualityRules(list(map(quality.RuleSet, _SETS)), {}).failures
    else:
        from benchmarks.curation_accuracy import judged

        def judge(block: list[str]) -> object:
            return judged(block, _SETS)

    times = [time.process_time()]
    for blocks in ([texts[:_BLOCK]], (texts[start : start + _BLOCK] for start in range(0, len(texts), _BLOCK))):
        for block in blocks:
            judge(block)
        times.append(time.process_time())
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    print(json.dumps({"speed": megabytes / (times[2] - times[1]), "first_block": times[1] - times[0]}))


if __name__ == "__main__":
    main(sys.argv[1])
