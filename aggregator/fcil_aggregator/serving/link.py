"""The aggregator's end of a link, which can also send without a task."""

from fcil_aggregator.serving.connection import ServerConnection
from fcil_proto import limits
from fcil_proto.messages import Message
from fcil_proto.sockets.link import Link


class ServerLink(Link):
    connection: ServerConnection

    def send_at_once(self, message: Message, encoded: bytes) -> bool:
        """Send a message now, or return False with nothing sent if it would have to wait.

        No `send` may be under way.
        """
        if len(encoded) > limits.PART_BYTES or not self.connection.has_room:
            return False
        self.connection.write(encoded)
        self._count(message, False, [len(encoded)])
        return True
