"""What heads read of each class, kept between tasks so that only changed classes are read again.

A new cache gives the same statistics as one that has followed the ledger for a year.
"""

from dataclasses import dataclass, replace

import sqlalchemy as sa

from fcil_aggregator.coordination.class_reading import ClassSample, FleetSpace, sample_class
from fcil_aggregator.coordination.fleet_scaling import fleet_scaling
from fcil_aggregator.store import classes, fleet, sums
from fcil_aggregator.store.groups import ClassReader, State
from fcil_learning.heads.scaling import Scaling
from fcil_learning.heads.statistics import ClassSummary, Pool, Statistics, groups_to_keep, summarise
from fcil_learning.outliers import disputes, gate
from fcil_learning.outliers.disputes import ClassGroups
from fcil_proto.errors import StateError
from fcil_proto.messages import ExtractorFile


@dataclass(frozen=True)
class ClassRecord:
    version: int
    views: float = 0.0
    summary: ClassSummary | None = None
    """None if it has no kept group."""
    evidence: disputes.Evidence | None = None
    change: gate.Change | None = None
    has_earlier_groups: bool = True
    """Whether it had kept groups before the task at hand."""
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
        self._pool: Pool | None = None
        self._read_with: object = None
        self._since = 0

    def refresh(self, db: sa.Connection, since: int) -> tuple[fleet.FleetRow, ExtractorFile]:
        """Catch up with the summed groups. Those of task `since` and later are the new ones."""
        row = fleet.read(db)
        file = fleet.extractors(db).get(row.extractor or "")
        if file is None:
            raise StateError("The fleet has no extractor. Give it one with `aggregator upgrade`.")
        self.scaling = fleet_scaling(db, row, file)
        read_with = file, row.ledger_version, self.scaling and self.scaling.packed()
        # An edit may have changed the maps, and a store that has gone back makes old groups new.
        if self._read_with != read_with or since < self._since:
            self.records, self._pool = {}, Pool(file.dim, defend=self._defend)
        if since != self._since:
            for class_id, record in self.records.items():
                self.records[class_id] = replace(record, change=None, has_earlier_groups=True)
        self._read_with, self._since = read_with, since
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
        totals: list[sums.Total],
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
                keep=keep,
                total=None if sample.is_whole else total,
                map_uncertainty=uncertainty,
            )
            record = replace(record, views=total.views, summary=summary)
        return self._with_evidence(record, sample, table) if self._defend else record

    def _with_evidence(
        self, record: ClassRecord, sample: ClassSample, table: ClassGroups
    ) -> ClassRecord:
        kept = table.only([group.state == State.KEPT for group in sample.groups])
        by_rank = sorted(range(len(sample.groups)), key=lambda row: sample.groups[row].rank)
        return replace(
            record,
            # In an order that does not change when some groups are set aside.
            evidence=disputes.evidence_of(table.rows(by_rank)),
            change=gate.change_of(kept, self._since),
            has_earlier_groups=bool((kept.tasks < self._since).any()),
            set_aside={
                (group.device, group.task): (group.state, group.looks_like)
                for group in sample.groups
                if group.state != State.KEPT
            },
            vouched=frozenset((g.device, g.task) for g in sample.groups if g.accepted),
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
