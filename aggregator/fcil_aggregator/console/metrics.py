"""Prometheus metrics. They need no secret, so none names a class or a device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fcil_aggregator.admin.status import FleetStatus
from fcil_aggregator.store.snapshot import FleetSnapshot
from fcil_proto.errors import StateError
from fcil_proto.meter import Meter


class Vitals(NamedTuple):
    """What a serving process knows without asking the store."""

    snapshot: FleetSnapshot
    seconds_since_tick: float
    """The seconds since the event loop last read the store."""
    links: int
    is_coordinator: bool
    round_updates: int
    meter: Meter


class Metrics(Collector):
    def __init__(self, vitals: Callable[[], Vitals], status: Callable[[], FleetStatus]) -> None:
        self._vitals, self._status = vitals, status

    def collect(self) -> Iterator[Metric]:
        yield from _of_process(self._vitals())
        with contextlib.suppress(StateError):  # /healthz tells of that.
            yield from _of_quality(self._status())


def _of_process(vitals: Vitals) -> Iterator[Metric]:
    row, head = vitals.snapshot.row, vitals.snapshot.head
    gauges = {
        "devices_online": ("Links to this process", vitals.links),
        "classes": ("Classes in the head", len(head.classes) if head else 0),
        "task": ("The task that takes contributions", row.task),
        "head_tasks": ("Tasks that the head covers", head.model.tasks if head else 0),
        "head_pinned": ("1 if an operator has pinned the head", row.is_pinned),
        "coordinator": ("1 if this process has the lease", vitals.is_coordinator),
    }
    for name, (meaning, value) in gauges.items():
        yield GaugeMetricFamily(f"fcil_{name}", meaning, value)
    yield CounterMetricFamily("fcil_round_updates", "Updates used in rounds", vitals.round_updates)
    traffic = CounterMetricFamily(
        "fcil_socket_bytes", "Bytes on device links", labels=["direction", "kind"]
    )
    for kind, count in (vitals.meter.traffic().by_kind | {"link": vitals.meter.overhead}).items():
        traffic.add_metric(["up", kind], count.up)
        traffic.add_metric(["down", kind], count.down)
    yield traffic


def _of_quality(status: FleetStatus) -> Iterator[Metric]:
    quality = status.quality
    yield GaugeMetricFamily("fcil_scored_views", "Views behind the accuracy", quality.views)
    if quality.accuracy is not None:
        yield GaugeMetricFamily("fcil_accuracy_ratio", "Recent accuracy", quality.accuracy / 100)
    yield GaugeMetricFamily("fcil_disputes", "Devices' classes set aside", len(status.disputes))
    merges = len(status.suggested_merges)
    yield GaugeMetricFamily("fcil_suggested_merges", "Classes that seem to be another", merges)
    views = GaugeMetricFamily("fcil_left_out_views", "Views that no head reads", labels=["reason"])
    portions = status.disputes + status.dropped
    for reason in "disputed", "harmful", "dropped":
        views.add_metric([reason], sum(item.views for item in portions if item.reason == reason))
    yield views
    waiting = sum(item.views for item in status.privacy.waiting.values())
    yield GaugeMetricFamily("fcil_waiting_views", "Masked views that are in no batch yet", waiting)
    stuck = status.privacy.awaiting_helper
    yield GaugeMetricFamily("fcil_views_awaiting_helper", "While it cannot be reached", stuck)
