"""Large images take turns, so that a process decodes no more at once than one image may be."""

import os
import threading

from fcil_edge.inference.decoding import limits
from fcil_edge.inference.heap import release_freed_memory

_SMALL_PIXELS = 4_000_000
"""An image of up to this many pixels, which takes 16 MB, never waits."""


class _Decoding:
    """The pixels of the large images that threads are decoding now."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed, self.pixels = threading.Condition(), 0


_decoding = _Decoding()
if hasattr(os, "register_at_fork"):  # The threads that had a turn do not exist in a child.
    os.register_at_fork(after_in_child=_decoding.reset)


class Turn:
    """One image's right to memory, from `take` to the end of the `with` block."""

    def __init__(self) -> None:
        self._pixels = 0

    def take(self, width: int, height: int) -> None:
        """Wait for room to decode an image. Raises ImageError if it is empty or too large."""
        limits.check_area(width, height)
        pixels = width * height
        if pixels > _SMALL_PIXELS and not self._pixels:
            with _decoding.changed:
                _decoding.changed.wait_for(lambda: _decoding.pixels + pixels <= limits.MAX_PIXELS)
                _decoding.pixels += pixels
                self._pixels = pixels

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pixels:
            release_freed_memory()
            with _decoding.changed:
                _decoding.pixels -= self._pixels
                _decoding.changed.notify_all()
