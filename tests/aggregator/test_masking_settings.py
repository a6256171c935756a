"""Settings that were meant to mask a fleet never give an unmasked one."""

import pytest

from fcil_aggregator.settings import make_settings
from fcil_fleet import Fleet
from fcil_proto.errors import InputError


def test_a_batch_size_with_no_helper_is_refused():
    with pytest.raises(InputError, match=r"`batch_views` .* no `helper`"):
        Fleet(0, settings={"batch_views": 20})


def test_a_masked_fleet_takes_it():
    with Fleet(1, privacy="masked", settings={"batch_views": 20}) as fleet:
        assert fleet[0].is_masked


@pytest.mark.parametrize("key", ["masked", "privacy", "secure_aggregation"])
def test_other_words_for_masking_name_the_helper(key):
    with pytest.raises(InputError, match="masked by `helper`"):
        make_settings({key: True})
