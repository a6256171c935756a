"""A camera-style app. It names each frame, and learns when a person gives a label.

Each line on stdin is the path of a frame, or a path, a tab and a label:

    FCIL_JOIN=... python camera.py STATE_FOLDER < frames.txt
"""

import sys
from pathlib import Path

from fcil_edge import Device, ImageError, NoClassesError, SyncError


def handle(device: Device, frame: Path, label: str) -> str:
    if label:
        device.learn(frame, label)  # Recognised here at once; shared in the background.
        return f"learned as {label}"
    try:
        best = device.predict(frame)
    except NoClassesError:
        return "something new"
    return "something new" if best.unknown else f"{best.label} ({best.score:.0%})"


def main() -> None:
    def on_head(classes: list[str]) -> None:
        print(f"The fleet now knows {len(classes)} classes.", file=sys.stderr)

    with Device(sys.argv[1], on_head=on_head) as device:
        for line in sys.stdin:
            path, _, label = line.rstrip("\r\n").partition("\t")
            try:
                print(f"{path}: {handle(device, Path(path), label)}", flush=True)
            except ImageError as error:
                print(error, file=sys.stderr)
        try:
            device.sync(timeout=20)
        except SyncError as error:
            print(f"It will be shared next time. {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
