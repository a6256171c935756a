"""What one request may ask of the service. The HTTP reference lists these."""

UPLOAD_BYTES = 32 * 2**20
"""The most bytes in a body of images."""
JSON_BYTES = 8 * 2**20
"""The most bytes in a JSON body, which takes several times its size once it is decoded."""
IMAGES = 1000
"""The most images in one request."""
FORM_PARTS = 4 * IMAGES
"""The most parts of a form, which leaves room for a label for each image, or a list of classes."""
BODY_SECONDS = 60
"""The most seconds for a body to arrive."""
CALLS_AT_ONCE = 4
"""The most calls of one operation that run at once. Later ones wait their turn."""
BODIES_IN_MEMORY = 3
"""The most bodies of the largest size in memory for one operation.

Past that, they are read one by one.
"""
OPEN_CALLS = 256
"""The most calls that are being read, are waiting or are running."""
IDLE_CONNECTIONS = 384
"""The most idle connections.

Past that, the oldest is closed. The service then fits in 1,024 files.
"""
ADDRESS_BYTES = 64 * 2**10
"""The most bytes in the path and the query, which may have a label for each image."""
HEADER_BYTES = 8 * 2**10
"""The most bytes in one header."""
SYNC_SECONDS = 600
"""The most seconds in the `timeout` of a sync."""
