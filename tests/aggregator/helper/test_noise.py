import pytest

from fcil_aggregator.helper import noise
from fcil_proto import limits
from fcil_proto.masking.pieces import DELTA, Layout

pytest.importorskip("opendp")
privacy_audit = pytest.importorskip("privacy_audit", exc_type=ModuleNotFoundError)


@pytest.mark.parametrize("epsilon", [limits.LEAST_EPSILON, 1.0, 8.0, limits.MOST_EPSILON])
def test_the_deviation_is_enough_by_another_account_and_not_much_more(epsilon):
    deviation = noise.deviation_for(epsilon)
    spent, delta = noise.mechanism(deviation).map(noise.SENSITIVITY)
    assert (spent <= epsilon, delta) == (True, DELTA)
    assert 0.85 * epsilon < privacy_audit.gaussian_epsilon(noise.SENSITIVITY / deviation) < epsilon


def test_noise_has_that_deviation():
    drawn = noise.draw(Layout("space", None, 4000, 4, 3.0))
    assert drawn.std() == pytest.approx(noise.deviation_for(3.0), rel=0.1)


def test_an_audit_stays_under_epsilon_until_the_noise_is_turned_down(tmp_path, monkeypatch):
    """The sampler takes no seed, so the bounds are those that chance all but never breaks."""
    assert max(privacy_audit.audit(tmp_path / "whole", 1.0, 200, 1 - 1e-8)) < 1
    deviation = noise.deviation_for(1.0) / 20
    monkeypatch.setattr(noise, "deviation_for", lambda _: deviation)
    assert min(privacy_audit.audit(tmp_path / "less", 1.0, 200, 1 - 1e-8)) > 1
