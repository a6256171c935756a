"""`Extractor`, which turns images into features with a frozen network."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from fcil_edge.inference.heap import release_freed_memory
from fcil_edge.inference.images import (
    ImageSource,
    Pixels,
    Snapshot,
    as_images,
    is_single_image,
    prepare,
)
from fcil_edge.inference.openvino_runtime import OpenVinoSession
from fcil_edge.inference.providers import PROVIDERS, Provider
from fcil_edge.inference.runtime import Features, Session
from fcil_learning.views.scale import scale_of, unrelated_pictures
from fcil_proto.errors import ExtractorError, ImageError, InputError
from fcil_proto.extractor import PROBE_SIZE, read_info

_In = TypeVar("_In")
_Out = TypeVar("_Out")

# Pixels in a batch. A CPU gains little from more, and a device has little memory to spare.
_CPU_BATCH_PIXELS = 16 * 128 * 128
_FRUGAL_BATCH_PIXELS = 2 * 128 * 128
_CUDA_BATCH_PIXELS = 256 * 128 * 128
# The probe's largest relative error. Processors round differently; a wrong kernel is far off.
_TOLERANCE = {"float32": 0.01, "fp16": 0.05, "int8": 0.1}
# int8 with ranges measured at run time turns the least difference into other roundings throughout.
_RUN_TIME_RANGES_TOLERANCE = 0.2
# bfloat16 keeps 8 bits of a value, as int8 does. The fast preset's probe is 4% off in it.
_BFLOAT16_TOLERANCE = 0.1


class Extractor:
    """A frozen network that turns images into features, loaded from an extractor file.

    Loading checks the network against the probe that the file holds. Threads may share one
    `Extractor`.

    Args:
        source: The file's path or content.
        threads: The most threads that a call keeps busy. With the default of one, all the work
            happens on the calling thread.
        provider: "cpu" or "cuda" for onnxruntime, "openvino", or "openvino-bfloat16" for 16 bits on
            a processor that has them.
        frugal: Whether to give up a few percent of a CPU's speed for smaller batches, which take
            less memory.
        singly: Whether the network sees one image at a time, so that no file can mix one image into
            the features of another.

    Raises:
        InputError: An argument cannot be used.
        ExtractorError: The file cannot be read, fails its probe, or is int8 and the provider is
            "cuda".
        MissingExtraError: The provider's runtime is not installed.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        threads: int = 1,
        provider: Provider = "cpu",
        *,
        frugal: bool = False,
        singly: bool = False,
    ) -> None:
        if not isinstance(threads, int) or threads < 1:
            raise InputError(f"threads must be a whole number from 1 up, not {threads!r}.")
        if not isinstance(provider, str) or provider not in PROVIDERS:
            raise InputError(f"The provider must be one of {PROVIDERS}, not {provider!r}.")
        if not isinstance(source, str | os.PathLike | bytes):
            raise InputError(f"An extractor is a path or bytes, not {type(source).__name__}.")
        model = source if isinstance(source, bytes) else _read(Path(source))
        self.info = read_info(model)
        self.sha256 = hashlib.sha256(model).hexdigest()
        self.provider = provider
        self.threads = threads
        if provider == "cuda" and self.info.precision == "int8":
            raise ExtractorError(
                "The CUDA provider has no int8 convolutions, so this file would run slowly. "
                "Export the same network with --precision fp16: it can serve the same fleet."
            )
        cpu_pixels = _FRUGAL_BATCH_PIXELS if frugal is True else _CPU_BATCH_PIXELS
        pixels = _CUDA_BATCH_PIXELS if provider == "cuda" else cpu_pixels
        fitting = max(1, pixels // self.info.size**2)
        self._batch_size = fitting if self.info.batchable and singly is False else 1
        self._session: Session | OpenVinoSession
        if provider.startswith("openvino"):
            self._session = OpenVinoSession(model, bfloat16=provider == "openvino-bfloat16")
        else:
            self._session = Session(model, provider)
        # Loading has made and freed a copy of the weights.
        release_freed_memory()
        self._check_probe()

    @cached_property
    def scale(self) -> float:
        """The usual squared distance between two images' transformed features.

        If the extractor file does not give the distance, it is measured on unrelated pictures.
        """
        known = self.info.scale
        return scale_of(self.embed(unrelated_pictures())) if known is None else known

    def embed(self, images: Iterable[ImageSource] | ImageSource) -> Features:
        """Return the features of one image or of an iterable of images, as float32 [N, dim].

        Raises:
            ImageError: An image cannot be read. The error is that of the first such image.
            ExtractorError: The network fails to run, or gives a wrong shape, NaN or infinity.
        """
        rows = []
        for result in self.stream(images):
            if isinstance(result, ImageError):
                raise result
            rows.append(result)
        return np.array(rows, np.float32).reshape(len(rows), self.info.dim)

    def stream(
        self, images: Iterable[ImageSource] | ImageSource
    ) -> Iterator[Features | ImageError]:
        """Yield, for each image in order, its features [dim] or the `ImageError` that it caused.

        `images` is one image or an iterable of them. Only a few batches are read ahead, and the
        iterable is always read on the calling thread. It may reuse a buffer or a file as soon as it
        is asked for the next image.

        Raises:
            ExtractorError: The network fails to run, or gives a wrong shape, NaN or infinity.
        """
        sources = as_images(images)
        only_one = is_single_image(images) or (isinstance(images, Sized) and len(images) == 1)
        if self.threads == 1 or only_one:
            for batch in _batches(map(self._prepare, sources), self._batch_size):
                yield from self._run(batch)
            return
        # One pool decodes and infers, so whichever is the slower gets the threads.
        with ThreadPoolExecutor(self.threads, "fcil-extractor") as pool:
            ahead = 2 * self.threads
            prepared = _map_ahead(pool, _decode, map(self._snapshot, sources), ahead)
            for results in _map_ahead(pool, self._run, _batches(prepared, self._batch_size), ahead):
                yield from results

    def _prepare(self, image: ImageSource) -> Pixels | ImageError:
        return _or_error(lambda: prepare(image, self.info.size, self.info.preprocessing))

    def _snapshot(self, image: ImageSource) -> Snapshot | ImageError:
        return _or_error(lambda: Snapshot(image, self.info.size, self.info.preprocessing))

    def _run(self, batch: list[Pixels | ImageError]) -> list[Features | ImageError]:
        readable = [item for item in batch if not isinstance(item, ImageError)]
        rows = iter(self._infer(np.array(readable)) if readable else ())
        return [item if isinstance(item, ImageError) else next(rows) for item in batch]

    def _infer(self, pixels: Pixels) -> Features:
        features = self._session.run(pixels)
        if features.shape != (len(pixels), self.info.dim) or features.dtype != np.float32:
            raise ExtractorError(
                f"The extractor gave {features.dtype} {features.shape} for {len(pixels)} images, "
                f"not {self.info.dim} float32 values each. Export it again."
            )
        if not np.isfinite(features).all():
            raise ExtractorError(
                "The extractor gave NaN or infinity. Export it again, in float32 if it is fp16."
            )
        return features

    def _check_probe(self) -> None:
        probe = self.info.probe
        pixels = np.frombuffer(probe.pixels, np.uint8).reshape(PROBE_SIZE, PROBE_SIZE, 3)
        expected = np.frombuffer(probe.features, "<f4")
        distance = np.linalg.norm(self.embed([pixels])[0] - expected)
        error = distance / max(float(np.linalg.norm(expected)), 1e-30)
        allowed = _TOLERANCE[self.info.precision]
        if self.info.precision == "int8" and not self.info.batchable:
            allowed = _RUN_TIME_RANGES_TOLERANCE
        remedy = "use a float32 export of the same network"
        if isinstance(self._session, OpenVinoSession) and self._session.is_bfloat16:
            allowed, remedy = max(allowed, _BFLOAT16_TOLERANCE), "use the 'openvino' provider"
        if not error <= allowed:
            raise ExtractorError(
                f"The extractor fails its probe: features computed here are {error:.1%} off the "
                f"stored ones ({allowed:.0%} is allowed), so they would not match the fleet's. "
                "The file is damaged, or this processor or runtime computes it wrongly. Copy it "
                f"again, or {remedy}."
            )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ExtractorError(
            f"Cannot read the extractor {path}: {error.strerror}. Give a file made by fcil-export."
        ) from error
    except ValueError as error:
        raise InputError(f"{str(path)!r} is not a path: {error}.") from None


def _or_error(step: Callable[[], _Out]) -> _Out | ImageError:
    try:
        return step()
    except ImageError as error:
        # A fresh one, since a traceback would keep the image alive as long as the error.
        return ImageError(*error.args)


def _decode(snapshot: Snapshot | ImageError) -> Pixels | ImageError:
    return snapshot if isinstance(snapshot, ImageError) else _or_error(snapshot.pixels)


def _batches(items: Iterator[_In], size: int) -> Iterator[list[_In]]:
    while batch := list(islice(items, size)):
        yield batch


def _map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[_In], _Out], items: Iterable[_In], ahead: int
) -> Iterator[_Out]:
    """Map in order with `ahead` calls in flight. `pool.map` would read all of `items` first."""
    pending: deque[Future[_Out]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
