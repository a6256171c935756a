"""What one request may ask of the service. The HTTP reference lists these."""

UPLOAD_BYTES = 32 * 2**20
"""Bytes in a body of images."""
JSON_BYTES = 8 * 2**20
"""Bytes in a JSON body, which takes several times its size once it is decoded."""
IMAGES = 1000
"""Images in one request."""
FORM_PARTS = 4 * IMAGES
"""Parts of a form, which leaves room for a label for each image, or for a list of classes."""
BODY_SECONDS = 60
"""Seconds for a body to arrive."""
CALLS_AT_ONCE = 4
"""Calls of one operation that run at once. Later ones wait their turn."""
BODIES_IN_MEMORY = 3
"""Bodies of the largest size in memory for one operation. Past that, they are read one by one."""
OPEN_CALLS = 256
"""Calls that are being read, are waiting or are running."""
IDLE_CONNECTIONS = 384
"""Idle connections, past which the oldest is closed. The service then fits in 1,024 files."""
ADDRESS_BYTES = 64 * 2**10
"""Bytes in the path and the query, which may have a label for each image."""
HEADER_BYTES = 8 * 2**10
"""Bytes in one header."""
SYNC_SECONDS = 600
"""Seconds in the `timeout` of a sync."""
