"""Features on disk, by extractor and image content, so that each is computed once."""

import io
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import platformdirs

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource
from fcil_fleet.simulation.fingerprints import fingerprints
from fcil_proto.arrays import Floats
from fcil_proto.files import write_atomically

_SHARD_IMAGES = 1024
Embed: TypeAlias = Callable[[list[list[ImageSource]]], Iterable[Floats]]
"""A function that gives the features of each list of images, in order."""


def cache_folder() -> Path:
    return Path(os.environ.get("FCIL_CACHE") or platformdirs.user_cache_dir("fcil"))


def cached_features(
    extractor: Extractor,
    images: Sequence[ImageSource],
    progress: Callable[[int, int], None] = lambda done, total: None,
    embed: Embed | None = None,
) -> Floats:
    """Return the images' features [N, D], computing only those that are not in the cache.

    An interrupted run keeps what it had done.
    """
    folder = cache_folder() / "features" / extractor.sha256[:32]
    folder.mkdir(parents=True, exist_ok=True)
    record = np.dtype([("image", "V16"), ("features", "<f4", (extractor.info.dim,))])
    wanted: dict[bytes, list[int]] = {}
    for index, name in enumerate(fingerprints(images, cache_folder() / "fingerprints")):
        wanted.setdefault(name, []).append(index)
    features = np.empty((len(images), extractor.info.dim), np.float32)

    total = len(wanted)

    def take(shard: np.ndarray) -> None:
        names = shard["image"].tolist()
        pairs = [(row, index) for row, name in enumerate(names) for index in wanted.pop(name, ())]
        if pairs:
            rows, indices = np.array(pairs).T
            features[indices] = shard["features"][rows]
            progress(total - len(wanted), total)

    for file in sorted(folder.glob("*.npy")):
        take(np.load(file, mmap_mode="r", allow_pickle=False))
    missing = list(wanted)
    chunks = [missing[i : i + _SHARD_IMAGES] for i in range(0, len(missing), _SHARD_IMAGES)]
    batches = [[images[wanted[name][0]] for name in chunk] for chunk in chunks]
    for chunk, rows in zip(
        chunks, embed(batches) if embed else map(extractor.embed, batches), strict=True
    ):
        shard = np.empty(len(chunk), record)
        shard["image"], shard["features"] = chunk, rows
        content = io.BytesIO()
        np.save(content, shard)
        write_atomically(folder / f"{secrets.token_hex(8)}.npy", content.getvalue())
        take(shard)
    return features
