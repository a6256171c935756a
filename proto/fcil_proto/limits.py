"""The protocol's limits. Each is set well above real use; docs/protocol.md lists them."""

CHUNK_BYTES = 64 * 1024
"""The extractor file is fetched in slices of this size."""
PART_BYTES = 256 * 1024
"""A longer message travels in parts of this size."""
FRAME_BYTES = PART_BYTES + 64
FRAGMENT_BYTES = 8 * 1024
"""What asyncio's TLS reads at once, in a process of ours that has thousands of such links."""
HELLO_BYTES = 64 * 1024
"""The most that a device may send before it is admitted."""
REQUEST_BYTES = 1024 * 1024
"""The most that a device may send in one message, unless a round asked for more."""
MESSAGE_BYTES = 512 * 1024 * 1024

CLASSES = 10_000
FEATURES = 8192
COLUMN_NAME_BYTES = REQUEST_BYTES // 4
"""All the names of a table's columns, which must fit into an entry beside its means."""
GROUPS = 256
"""Groups in one ledger entry."""
GROUP_VIEWS = 100_000
"""The most views that one group may stand for."""
BATCH_PIECES = 4096
"""Masked pieces that are summed into one group."""
LEAST_EPSILON, MOST_EPSILON = 0.05, 50.0
CLAIMS = 16_384
"""Claims in one contribution."""
CHECKED_ENTRIES = 4096
"""Entries that one `check` asks about."""
MAGNITUDE = 1e6
"""No value of an array may be larger. It keeps every sum and square finite in float32."""
