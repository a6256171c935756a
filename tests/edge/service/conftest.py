import pytest

from fcil_fleet.testing.fleet import Fleet
from service_support import served


@pytest.fixture
def client(alone, state):
    """Of a device with no fleet."""
    with served(alone, state) as opened:
        yield opened


@pytest.fixture
def fleet():
    with Fleet(2) as opened:
        yield opened


@pytest.fixture
def member(fleet):
    """The client of the fleet's first device."""
    with served(fleet.restart_device(0, name="Kitchen"), fleet.device_state(0)) as opened:
        yield opened
