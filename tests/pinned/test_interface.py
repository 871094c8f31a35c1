"""Every name, parameter, flag and JSON key that a release's manual shows is still there. Nothing else is promised."""

import json

import pytest

from tests.fixtures import ROOT
from tests.pinned import interface

RELEASED = {
    name: json.loads((ROOT / f"tests/golden/writer-{name[-1]}/interface.json").read_text()) for name in ("0.2", "0.3")
}
# docs/upgrading.md has each of these.
CHANGED = {
    ("0.2", "reader:GrainPipelineBuilder"): ["to_torch takes rank = 0 at 1", "to_torch takes world_size = 1 at 2"],
    ("0.2", "recipe"): ["holdout_rule = None"],
    ("0.2", "flags"): [
        f"{name} --holdout-rule takes None values, and defaults to ==SUPPRESS==" for name in ("prepare", "preview")
    ],
}


def lost(released, present):
    return sorted(set(released) - set(present))


@pytest.mark.parametrize(("release", "name"), [(each, name) for each in RELEASED for name in RELEASED[each]["names"]])
def test_a_public_name_keeps_its_path_members_and_parameters(release, name):
    assert lost(RELEASED[release]["names"][name], interface.facts_about_name(name)) == CHANGED.get((release, name), [])


@pytest.mark.parametrize("release", RELEASED)
def test_the_packages_still_export_their_names(release):
    for package in interface.PACKAGES:
        released = [name.partition(":")[2] for name in RELEASED[release]["names"] if name.startswith(f"{package}:")]
        assert released
        assert lost(released, __import__(package).__all__) == []


@pytest.mark.parametrize("release", RELEASED)
def test_every_recipe_key_keeps_its_default(release):
    now = [*interface.recipe_keys()]
    now += [f"{key.partition(' = ')[0]} = PydanticUndefined" for key in now]  # one that was required may get a default
    assert lost(RELEASED[release]["recipe"], now) == CHANGED.get((release, "recipe"), [])


@pytest.mark.parametrize("release", RELEASED)
def test_every_command_keeps_its_flags(release):
    assert lost(RELEASED[release]["flags"], interface.flags()) == CHANGED.get((release, "flags"), [])


@pytest.mark.parametrize("name", interface.JSON_COMMANDS)
def test_json_output_keeps_its_keys(name):
    assert lost([key for each in RELEASED.values() for key in each[name]], interface.printed_keys(name)) == []
