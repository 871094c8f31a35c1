"""The supported families. For each, a test shows that a packed row gives the logits of its examples, one by one."""

import json
from functools import lru_cache

from shard_format.errors import DatasetError
from shard_format.images.families.family import Family
from shard_format.images.families.gemma3 import Gemma3
from shard_format.images.families.gemma4 import Gemma4
from shard_format.images.families.llava import Llava
from shard_format.images.families.maxtext_gemma3 import MaxTextGemma3
from shard_format.images.families.maxtext_qwen3_vl import MaxTextQwen3Vl
from shard_format.images.families.qwen import Qwen3Vl, Qwen25Vl
from shard_format.images.families.smolvlm import SmolVlm
from shard_format.images.policy import ImagePolicy

FAMILIES: list[type[Family]] = [SmolVlm, Qwen25Vl, Qwen3Vl, Gemma3, Gemma4, Llava, MaxTextGemma3, MaxTextQwen3Vl]


@lru_cache(maxsize=16)
def family_of(policy: ImagePolicy) -> Family:
    for kind in FAMILIES:
        if kind.name == policy.family:
            return kind(**json.loads(policy.facts))
    raise DatasetError(f"This tokenmill does not know the image family {policy.family!r}. Upgrade tokenmill.")
