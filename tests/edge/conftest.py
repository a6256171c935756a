import pytest

from fcil_edge import Device


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def alone(state, tiny_file):
    """A device with no fleet."""
    with Device(state, extractor=tiny_file) as device:
        yield device
