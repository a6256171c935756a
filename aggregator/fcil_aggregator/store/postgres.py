"""PostgreSQL connections that never wait for ever, and that work through pgbouncer."""

import time
from collections.abc import Callable, Generator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from fcil_proto.errors import InputError

_CONNECT_SECONDS = 5
# A writer whose link fell silent halfway through a batch is not idle, so no timeout of the server's
# ends it, and it would keep the write lock. `Database.write` names each by its patience.
_END_LOST_WRITERS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND application_name = %(name)s
AND wait_event = 'ClientRead' AND state_change < now() - %(idle)s::interval
"""


class _TimedConnection(psycopg.Connection[Any]):
    """A connection that gives up on a silent server.

    TCP keepalives miss a server that has hung behind a live kernel or proxy.
    """

    silence: float

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._until_silent(gen), *arguments, **options)

    def _until_silent(self, operation: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Run an operation, and fail it if the server stays silent for too long.

        psycopg resumes an operation ten times a second, with 0 if its socket is not ready.
        """
        heard = time.monotonic()
        try:
            wanted = next(operation)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.silence:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer for {self.silence:g} seconds")
                wanted = operation.send(ready)
        except StopIteration as finished:
            return finished.value


def connector(url: str, silence: float) -> Callable[[], _TimedConnection]:
    """Return a function that connects to `url`.

    libpq reads the URL, so its options and several hosts mean what its documents say.
    """
    try:
        given: dict[str, Any] = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        # Its message would repeat the URL, password included.
        raise InputError("--database is not a URL that PostgreSQL can read.") from None
    options: dict[str, Any] = {
        "connect_timeout": _CONNECT_SECONDS,
        "client_encoding": "utf8",
    } | given

    def connect() -> _TimedConnection:
        # Behind pgbouncer, the next transaction may find no statement that this one prepared.
        connection = _TimedConnection.connect(prepare_threshold=None, **options)
        connection.silence = silence
        idle = f"{silence:.0f}s"
        connection.execute(_END_LOST_WRITERS, {"name": f"fcil writer {idle}", "idle": idle})
        connection.commit()
        return connection

    return connect
