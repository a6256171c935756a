import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_backbone.cost import training_cost
from fcil_backbone.presets import FCS_PRESETS, FEDERATED_PRESETS
from fcil_backbone.settings import Federation, Recipe, read_recipe, write_recipe
from fcil_learning.evaluation.scenario import Scenario
from fcil_proto.errors import InputError

GOOD = write_recipe(Recipe(), ["cat", "dog"])


@pytest.mark.parametrize("preset", FEDERATED_PRESETS.values(), ids=FEDERATED_PRESETS)
def test_a_recipe_survives_as_strings(preset):
    strings = write_recipe(preset.recipe, ["Ünï", "b"])
    assert all(isinstance(value, str) for value in strings.values())
    assert read_recipe(strings | {"round": "7"}) == (preset.recipe, ["Ünï", "b"])


def test_presets_are_in_bounds_and_named_after_their_tasks():
    for name, groups in [*FCS_PRESETS.items(), *FEDERATED_PRESETS.items()]:
        assert all(group.changed() == group for group in groups)
        named = name.removesuffix("-quick").split("-")[-1]
        assert named in ("reduced", "pretrained", str(Scenario.parse(groups.study.scenario).later))


@pytest.mark.parametrize(
    "change",
    [
        {"format": "3"},
        {"rate": "nan"},
        {"rate": "inf"},
        {"rate": "-1"},
        {"epochs": "1000000"},
        {"size": "100000"},
        {"stem": "5"},
        {"server_momentum": "1"},
        {"optimizer": "lion"},
        {"surprise": "1"},
        {"classes": '["cat", "CAT"]'},
        {"classes": '["cat"]'},
        {"classes": '["cat", ""]'},
        {"classes": "[" * 100_000},
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_bad_recipe_is_refused(change):
    with pytest.raises(InputError, match="fcil-backbone start"):
        read_recipe(GOOD | change)


def test_no_field_of_a_recipe_falls_back_to_a_default():
    for name in GOOD:
        with pytest.raises(InputError, match=name):
            read_recipe({key: value for key, value in GOOD.items() if key != name})


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(sorted(GOOD)), st.text(max_size=8) | st.floats().map(str))
def test_any_text_gives_a_recipe_in_bounds_or_a_named_error(name, text):
    try:
        recipe, _ = read_recipe(GOOD | {name: text})
    except InputError:
        return
    assert recipe.changed() == recipe


@pytest.mark.parametrize("name", [name for name in FEDERATED_PRESETS if name.endswith("-quick")])
def test_a_quick_preset_keeps_the_papers_setting_for_a_tenth_of_its_arithmetic(name):
    quick, paper = FEDERATED_PRESETS[name], FEDERATED_PRESETS[name.removesuffix("-quick")]
    assert (quick.study, quick.federation) == (paper.study, paper.federation)
    ours, theirs = (training_cost(x.recipe, x.federation, 50, 25_000) for x in (quick, paper))
    assert ours.operations < theirs.operations / 10


def test_the_papers_cost_is_that_of_a_resnet_18():
    """It has 11.2 million weights, and takes 0.556 billion multiply-adds at 32 px."""
    cost = training_cost(Recipe(), Federation(), 50, 25_000)
    assert cost.images == 100 * 10 * 2_500
    assert cost.operations == pytest.approx(cost.images * 3 * 2 * 0.556e9, rel=0.01)
    assert cost.bytes == pytest.approx(100 * 5 * 2 * 4 * 11.2e6, rel=0.01)
