"""The protocol's limits. Each is set well above real use; docs/reference/protocol.md lists them."""

CHUNK_BYTES = 64 * 1024
"""The size of the slices in which a device fetches the extractor file."""
PART_BYTES = 256 * 1024
"""The size of the parts in which a longer message travels."""
FRAME_BYTES = PART_BYTES + 64
"""The longest websocket frame: one part, and room for its wrapping."""
FRAGMENT_BYTES = 8 * 1024
"""The bytes that asyncio's TLS reads at once, in a process of ours that has thousands of links."""
HELLO_BYTES = 64 * 1024
"""The longest message that a device may send before it is admitted."""
REQUEST_BYTES = 1024 * 1024
"""The longest message that an admitted device may send, unless a round asked for more."""
MESSAGE_BYTES = 512 * 1024 * 1024
"""The longest message that a device accepts, and the largest extractor file."""

CLASSES = 10_000
"""The most classes in a fleet. The operator's `max_classes` may allow fewer."""
FEATURES = 8192
"""The most values in a feature or a plain vector."""
COLUMN_NAME_BYTES = REQUEST_BYTES // 4
"""The most bytes in a table's column names, which must fit into an entry beside its means."""
GROUPS = 256
"""The most groups, pieces or changes in one ledger entry."""
GROUP_VIEWS = 100_000
"""The most views that one group or one batch may stand for."""
BATCH_PIECES = 4096
"""The most masked pieces that are summed into one batch."""
LEAST_EPSILON, MOST_EPSILON = 0.05, 50.0
"""The lowest and the highest ε that a masked fleet may have. A lower ε is stricter."""
CLAIMS = 16_384
"""The most claims in one message."""
CHECKED_ENTRIES = 4096
"""The most entries that one `check` asks about."""
MAGNITUDE = 1e6
"""The largest size of any value in an array. It keeps every sum and square finite in float32."""
