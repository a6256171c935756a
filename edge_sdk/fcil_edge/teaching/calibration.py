"""Setting a site's own limit on what is a known image, from images that are not learned."""

import numbers
from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np

from fcil_edge.storage.queries import pages
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Calibrated
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.arrays import Floats
from fcil_proto.errors import ImageError, InputError

_RATES = 0.001, 0.5


def calibrate(
    store: DeviceStore,
    classifier: LiveClassifier,
    current: tuple[str, Classifier],
    features: Iterable[Floats | ImageError],
    rate: object,
) -> Calibrated:
    """Set and store the limit past which an image is unknown.

    `features` are of the space and for the head in `current`. On any error nothing changes.
    """
    (least, most), (space, head) = _RATES, current
    if not isinstance(rate, numbers.Real) or not least <= float(rate) <= most:
        raise InputError(f"rate must be a share from {least} to {most}, such as 0.05.")
    found, unknown_before = [np.zeros(0, np.float32)], 0
    for page in pages(features):
        if errors := [item for item in page if isinstance(item, ImageError)]:
            raise errors[0]
        distances, limits = head.distances(np.array(page))
        found.append(distances)
        unknown_before += int((distances > limits).sum())
    distances = np.concatenate(found)
    factor = head.limits.calibration_for(distances, float(rate))
    with store.transaction():
        calibrations = store.fleet.calibrations | {space: factor}
        store.save_fleet(msgspec.structs.replace(store.fleet, calibrations=calibrations))
        classifier.invalidate_on_commit()
    limit = replace(head, spread=replace(head.spread, calibration=factor)).limits.limits[0]
    return Calibrated(len(distances), unknown_before, int((distances > limit).sum()))
