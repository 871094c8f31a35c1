"""Every name, parameter, flag and JSON key that a release's manual shows is still there. Nothing else is promised."""

import json

import pytest

from tests.pinned import interface
from tests.pinned.second_release import GOLDEN

RELEASED = json.loads((GOLDEN / "interface.json").read_text())
# docs/upgrading.md has each of these.
CHANGED = {"reader:GrainPipelineBuilder": ["to_torch takes rank = 0 at 1", "to_torch takes world_size = 1 at 2"]}
GONE_FLAGS = [
    f"{name} --holdout-rule takes None values, and defaults to ==SUPPRESS==" for name in ("prepare", "preview")
]


def lost(released, present):
    return sorted(set(released) - set(present))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_path_members_and_parameters(name):
    assert lost(RELEASED["names"][name], interface.facts_about_name(name)) == CHANGED.get(name, [])


def test_the_packages_still_export_their_names():
    for package in interface.PACKAGES:
        released = [name.partition(":")[2] for name in RELEASED["names"] if name.startswith(f"{package}:")]
        assert released
        assert lost(released, __import__(package).__all__) == []


def test_every_recipe_key_keeps_its_default():
    now = [*interface.recipe_keys()]
    now += [f"{key.partition(' = ')[0]} = PydanticUndefined" for key in now]  # one that was required may get a default
    assert lost(RELEASED["recipe"], now) == ["holdout_rule = None"]


def test_every_command_keeps_its_flags():
    assert lost(RELEASED["flags"], interface.flags()) == GONE_FLAGS


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("inspect", []),
        ("inspect --row", ["--row", 0]),
        ("trace", ["--step", 0, "--batch-size", 2]),
        ("dropped", ["--reason", "near"]),
        ("find", ["--id", "p0"]),
    ],
)
def test_json_output_keeps_its_keys(cli, name, arguments):
    shown = json.loads(cli(name.split()[0], GOLDEN / "datasets/curated", "--json", *arguments)[1])
    assert lost(RELEASED[name], interface.json_keys(shown[0] if isinstance(shown, list) else shown)) == []
