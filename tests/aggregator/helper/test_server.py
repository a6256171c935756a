import asyncio
from contextlib import closing

import pytest
from msgspec.structs import replace

from fcil_aggregator.pooling.client import HelperError, linked
from fcil_fleet.testing.in_process import InProcessHelper
from fcil_proto.masking.codes import PairingCode


@pytest.fixture
def code(tmp_path):
    with closing(InProcessHelper(tmp_path / "helper")) as helper:
        yield PairingCode.parse(helper.store.pair())


def rules_of(code, epsilon=None):
    async def ask():
        async with linked(code) as helper:
            return await helper.rules(epsilon)

    return asyncio.run(ask())


def test_the_paired_aggregator_is_told_the_rules(code):
    rules = rules_of(code)
    assert (rules.views, rules.devices, rules.noise) == (10, 3, 0)


def test_anyone_else_is_turned_away(code):
    with pytest.raises(HelperError, match="HTTP 401"):
        rules_of(replace(code, secret=bytes(32)))


def test_the_aggregator_trusts_only_the_helper_of_its_code(code, tmp_path):
    with closing(InProcessHelper(tmp_path / "other")) as other:
        url = PairingCode.parse(other.store.pair()).url
        with pytest.raises(HelperError, match="certificate"):
            rules_of(replace(code, url=url))


@pytest.mark.logs_errors
def test_a_malformed_request_is_declined_and_the_helper_goes_on(code):
    with pytest.raises(HelperError, match="epsilon"):
        rules_of(code, -1.0)
    assert rules_of(code).views == 10
