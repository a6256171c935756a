import asyncio
from unittest import mock

import pytest

from fcil_aggregator.coordination.coordinator import Coordinator
from fcil_aggregator.coordination.schedule import Attendance
from fcil_aggregator.settings import Settings
from fcil_aggregator.tasks import BackgroundTasks
from stored_fleet import StoredFleet


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_stop_while_a_task_is_closing_begins_no_head(tmp_path, is_stopped):
    async def run(row):
        writing, written = asyncio.Event(), asyncio.Event()

        async def write(*_):
            writing.set()
            await written.wait()

        store = mock.Mock(read=mock.AsyncMock(return_value=Attendance(1, 1, 1)), write=write)
        live, tasks = mock.Mock(**{"current.row": row}), BackgroundTasks()
        maker = mock.Mock(batcher=None, make=mock.AsyncMock())
        tasks.spawn(Coordinator(Settings(), store, live, maker, tasks, asyncio.Event()).step())
        await writing.wait()
        if is_stopped:
            tasks.cancel()
        written.set()
        for _ in range(2):  # The step, and whatever it has spawned.
            await tasks.wait()
        return maker.make.called

    with StoredFleet(tmp_path) as fleet:
        assert asyncio.run(run(fleet.row())) is not is_stopped
