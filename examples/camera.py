"""Print what a camera sees, whenever that changes. It needs the `video` extra.

FCIL_JOIN=... python camera.py STATE_FOLDER [VIDEO_FILE_OR_ADDRESS]
"""

import sys

from fcil_edge import Device

with Device(sys.argv[1]) as device:
    if not device.classes:
        device.sync()
    for event in device.watch(sys.argv[2] if len(sys.argv) > 2 else 0):
        print(
            f"{event.time:.1f} s: {'something new' if event.unknown else event.label}", flush=True
        )
