"""The pytest plugin. It imports nothing more until a test asks for a fleet."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fcil_fleet.testing.fleet import Fleet


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fcil_fleet(**options): the options of fcil_fleet.Fleet")


@pytest.fixture
def fcil_fleet(request: pytest.FixtureRequest) -> Iterator["Fleet"]:
    """Provide a `Fleet` with a real aggregator and three real devices.

    To give `Fleet` other arguments, mark the test, as in `fcil_fleet(devices=10)`.
    """
    from fcil_fleet.testing.fleet import Fleet

    marker = request.node.get_closest_marker("fcil_fleet")
    with Fleet(*marker.args, **marker.kwargs) if marker else Fleet() as fleet:
        yield fleet
