"""Taking in what the operator and the aggregator have made of a device's classes and groups."""

from msgspec.structs import replace

from fcil_edge.storage import groups, images, pieces
from fcil_edge.storage.records import NO_ROOM, TAKEN_OUT
from fcil_edge.storage.store import DeviceStore
from fcil_proto.messages import Standing
from fcil_proto.names import clean_name, name_key


def apply_standing(store: DeviceStore, standing: Standing) -> None:
    """Classes take their new names, and each group notes why it is left out, if it is."""
    aliases = {name_key(old): clean_name(new) for old, new in standing.aliases.items()}
    verdicts = {
        group: (item.reason, item.looks_like) for item in standing.left_out for group in item.groups
    }
    pooled = {item.piece: item for item in standing.pooled}
    with store.changing_predictions() as db:
        renamed = images.class_names(db).keys() & aliases.keys()
        for old in renamed:
            images.rename_class(db, old, name_key(aliases[old]), aliases[old])
        for number, group_id, reason, detail in groups.verdicts(db):
            if item := pooled.get(group_id):
                pieces.note_batch(db, number, item.batch, item.views)
            verdict = verdicts.get(group_id, ("", ""))
            if reason != NO_ROOM and verdict != (reason, detail):
                groups.leave_out(db, number, *verdict)
                groups.hide_views(db, number, verdict[0] in TAKEN_OUT)
        # The helper sums only pieces that were sealed with one name.
        for key in {name_key(aliases[old]) for old in renamed if name_key(aliases[old]) != old}:
            pieces.seal_again(db, "unfilled", key)
        store.save_fleet(replace(store.fleet, edition=standing.edition, aliases=aliases))
