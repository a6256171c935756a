"""What heads read of each class, kept between tasks so that only changed classes are read again.

A new cache gives the same statistics as one that has followed the ledger for a year.
"""

from dataclasses import dataclass, replace

import sqlalchemy as sa

from fcil_aggregator.coordination.class_reading import ClassSample, FleetSpace, sample_class
from fcil_aggregator.coordination.fleet_scaling import fleet_scaling
from fcil_aggregator.store import classes, fleet, sums
from fcil_aggregator.store.groups import ClassReader, LedgerState
from fcil_learning.heads.scaling import Scaling
from fcil_learning.heads.statistics import (
    ClassSummary,
    Statistics,
    StatisticsPool,
    groups_to_keep,
    summarise,
)
from fcil_learning.outliers import class_model
from fcil_learning.outliers.class_model import ClassGroups, ClassModel
from fcil_proto.errors import StateError
from fcil_proto.messages import ExtractorFile


@dataclass(frozen=True)
class ClassRecord:
    version: int
    views: float = 0.0
    summary: ClassSummary | None = None
    """The class's summary, or None if it has no kept group."""
    model: ClassModel | None = None
    """The model of the class's kept and set-aside groups, or None with no defence."""
    set_aside: dict[tuple[str, int], tuple[str, int]] | None = None
    """By device and task: the state of what is set aside, and the class that it looks like."""
    vouched: frozenset[tuple[str, int]] = frozenset()
    """The devices and tasks whose groups the operator has accepted."""


class ClassCache:
    def __init__(self, *, scatter: bool, defend: bool) -> None:
        self._scatter, self._defend = scatter, defend
        self.records: dict[int, ClassRecord] = {}
        self.names: dict[int, str] = {}
        self.scaling: Scaling | None = None
        self._pool: StatisticsPool | None = None
        self._read_with: object = None
        self._summed = 0

    def refresh(self, db: sa.Connection) -> tuple[fleet.FleetRow, ExtractorFile]:
        """Catch up with the summed groups."""
        row = fleet.read(db)
        file = fleet.extractors(db).get(row.extractor or "")
        if file is None:
            raise StateError("The fleet has no extractor. Give it one with `aggregator upgrade`.")
        self.scaling = fleet_scaling(db, row, file)
        read_with = file, row.ledger_version, self.scaling and self.scaling.packed()
        # An edit may have changed the maps, and a store that has gone back has other groups.
        if self._read_with != read_with or row.summed < self._summed:
            self.records, self._pool = {}, StatisticsPool(file.dim, defend=self._defend)
        self._read_with, self._summed = read_with, row.summed
        registry, space = classes.rows(db), FleetSpace(db, file, self.scaling)
        keep = groups_to_keep(sums.count_classes(db)) if self._scatter else 0
        self.names = {class_id: about.name for class_id, about in registry.items()}
        self.records = {key: record for key, record in self.records.items() if key in registry}
        for class_id, about in registry.items():
            if not _is_current(self.records.get(class_id), about.version, keep):
                sample = sample_class(ClassReader(db, class_id, row.summed))
                totals = sums.totals(db, class_id)
                self.records[class_id] = self._record(about.version, sample, totals, space, keep)
        return row, file

    def _record(
        self,
        version: int,
        sample: ClassSample,
        totals: list[sums.KindTotal],
        space: FleetSpace,
        keep: int,
    ) -> ClassRecord:
        record = ClassRecord(version)
        if not sample.groups:
            return record
        table = space.table(sample.groups)
        if sample.for_head:
            total, uncertainty = space.total(totals)
            head_rows = slice(sample.for_head)
            summary = summarise(
                table.means[head_rows],
                table.views[head_rows],
                table.devices[head_rows],
                defend=self._defend,
                tasks=table.tasks[head_rows],
                keep=keep,
                total=None if sample.is_whole else total,
                map_uncertainty=uncertainty,
            )
            record = replace(record, views=total.views, summary=summary)
        return self._with_model(record, sample, table) if self._defend else record

    def _with_model(
        self, record: ClassRecord, sample: ClassSample, table: ClassGroups
    ) -> ClassRecord:
        by_rank = sorted(range(len(sample.groups)), key=lambda row: sample.groups[row].rank)
        vouched = frozenset((g.device, g.task) for g in sample.groups if g.accepted)
        return replace(
            record,
            # In an order that does not change when some groups are set aside.
            model=class_model.fit(table.rows(by_rank), vouched),
            set_aside={
                (group.device, group.task): (group.state, group.looks_like)
                for group in sample.groups
                if group.state != LedgerState.KEPT
            },
            vouched=vouched,
        )

    def statistics(self) -> Statistics:
        assert self._pool is not None
        summaries = {key: item.summary for key, item in self.records.items() if item.summary}
        return self._pool.statistics(summaries, self.names)

    def views(self) -> float:
        return sum(record.views for record in self.records.values())


def _is_current(record: ClassRecord | None, version: int, keep: int) -> bool:
    if record is None or record.version != version:
        return False
    return not (record.summary and record.summary.is_cut and len(record.summary.sizes) < keep)
