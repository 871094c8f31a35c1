import pytest

from tests import conformance
from tests.fixtures import needs_assets

pytestmark = needs_assets
# Templates that show tools, for each family that has one. Every kind of chat must be exact with these.
WHOLLY_EXACT = {
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "gemma4",
    "mistral_large_4",
    "deepseekv3_v2",
    "glm4moe",
    "gptoss",
}


@pytest.mark.parametrize("name", conformance.template_names())
def test_a_real_template_is_exact_or_refused(name):
    outcomes = conformance.check(name)
    required = outcomes if name in WHOLLY_EXACT else ("single", "reasoning")
    assert all(outcomes[kind].startswith("exact") for kind in required), outcomes
