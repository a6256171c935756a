"""The device's own head reads a bounded sample of a long record."""

import numpy as np
import pytest

from fcil_edge.storage import vectors
from fcil_edge.teaching import sampling

pytestmark = pytest.mark.fcil_fleet(1, features=4, background=False)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_sample_has_the_old_and_the_new_and_all_of_a_small_class(
    fcil_fleet, monkeypatch, is_shared
):
    rng, device = np.random.default_rng(0), fcil_fleet[0]
    lessons = ("big", 600, [4, 0, 0, 0]), ("small", 20, [0, 0, 6, 0]), ("big", 600, [0, 4, 0, 0])
    for label, count, centre in lessons:
        device.learn_features(rng.normal(centre, 1, (count, 4)), label)
        if is_shared:
            device.share()
    read, read_vectors = [], vectors.read
    monkeypatch.setattr(vectors, "read", lambda *g: read.extend(g[2]) or read_vectors(*g))

    def own_head():
        read.clear()
        head = fcil_fleet.restart_device(0, background=False)._own_head()[1]
        means = head.prototypes * head.scaling.scale + head.scaling.centre
        return head.views, means, len(set(read))

    views, means, rows = own_head()
    for name in "_SCENES", "_SCENES_EACH_FEATURE":
        monkeypatch.setattr(sampling, name, 1)
    sampled_views, sampled_means, sampled_rows = own_head()
    assert sampled_rows < rows / 3
    assert views.tolist() == [1200, 20]
    assert sampled_views == pytest.approx(views, rel=0.05)
    np.testing.assert_allclose(sampled_means[0], means[0], atol=0.25)
    np.testing.assert_allclose(sampled_means[1], means[1], atol=1e-4)
