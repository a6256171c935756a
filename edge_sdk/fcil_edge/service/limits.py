"""What one request may ask of the service. docs/service.md lists these."""

UPLOAD_BYTES = 32 * 2**20
"""A body of images."""
JSON_BYTES = 8 * 2**20
"""A JSON body, which takes several times its size once it is decoded."""
IMAGES = 1000
"""Images in one request."""
FORM_PARTS = 4 * IMAGES
"""Parts of a form, which leaves room for a label for each image, or for a list of classes."""
BODY_SECONDS = 60
"""For a body to arrive."""
CALLS_AT_ONCE = 4
"""Of one operation. Later ones wait their turn."""
BODIES_IN_MEMORY = 3
"""When one operation's bodies take as much as this many of the largest, only one more is read."""
OPEN_CALLS = 256
"""Calls that are being read, are waiting or are running."""
IDLE_CONNECTIONS = 384
"""With `OPEN_CALLS`, it leaves a process that may open 1,024 files enough for the rest."""
ADDRESS_BYTES = 64 * 2**10
"""The path and the query, which may have a label for each image."""
HEADER_BYTES = 8 * 2**10
SYNC_SECONDS = 600
"""The longest `timeout` of a sync."""
