"""`fcil-fleet load --sync-only`."""

import msgspec
import pytest

from fcil_fleet.capacity import load
from fcil_fleet.cli.main import main
from fcil_proto.errors import InputError


def test_devices_that_only_sync_share_a_few_links_and_all_get_the_head(monkeypatch, capsys):
    linked, counts, members, visit = set(), [], set(), load.visit

    async def watched(member, meter, goal):
        linked.add(member)
        members.add(member)
        counts.append(len(linked))
        await visit(member, meter, goal)
        linked.remove(member)

    monkeypatch.setattr(load, "visit", watched)
    monkeypatch.setattr(load, "_AT_ONCE", 4)
    size = ["--devices", "20", "--classes", "5", "--features", "32", "--tasks", "2"]
    main(["load", "--sync-only", *size, "--restart", "--json"])
    figures = msgspec.json.decode(capsys.readouterr().out)
    assert (figures["devices"], figures["lost_updates"]) == (20, 0)
    assert (max(counts), len(counts)) == (4, 20 * 2 * 2)
    assert [len(member.head.classes) for member in members] == [10] * 20
    assert {member.outbox.acknowledged_views for member in members} == {2 * load.FLOOR}


def test_rounds_need_devices_that_stay_linked():
    with pytest.raises(InputError, match="--rounds or --sync-only"):
        load.run_load(load.Load(devices=2, rounds=1, sync_only=True))
