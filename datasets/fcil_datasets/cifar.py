"""CIFAR-100 as its authors distribute it: the python or binary version, packed or unpacked."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fcil_proto.errors import InputError

_PYTHON_FILES = ("meta", "train", "test")
_BINARY_FILES = ("fine_label_names.txt", "train.bin", "test.bin")
_PIXELS = 3 * 32 * 32
_LARGEST_FILE = 256 * 2**20  # The training file has 148 MiB.
_DAMAGE = (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError, AttributeError)


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that builds plain containers and NumPy arrays, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
        }
        try:
            return allowed[module.replace("._core.", ".core."), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}") from None


def is_cifar100(path: Path) -> bool:
    """Return whether `path` is an archive, or a folder with the files of either version."""
    return path.is_file() or any(
        (path / files[0]).is_file() for files in (_PYTHON_FILES, _BINARY_FILES)
    )


def read_cifar100(path: Path) -> list[tuple[list[np.ndarray], list[str]]]:
    """Read the images (uint8, 32 x 32 x 3) and class names of the training, then the test set."""
    try:
        files = _read_files(path)
        if files.keys() >= set(_PYTHON_FILES):
            meta, *parts = (_unpickle(files[name]) for name in _PYTHON_FILES)
            names = meta["fine_label_names"]
            return [_named(part["data"], part["fine_labels"], names) for part in parts]
        if files.keys() >= set(_BINARY_FILES):
            listing, *blobs = (files[name] for name in _BINARY_FILES)
            # A record is a coarse label, a fine label and the pixels.
            tables = [np.frombuffer(blob, np.uint8).reshape(-1, 2 + _PIXELS) for blob in blobs]
            return [_named(table[:, 2:], table[:, 1], listing.decode().split()) for table in tables]
        raise ValueError("it holds neither meta, train and test nor their binary versions")
    except (*_DAMAGE, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as CIFAR-100: {str(error).splitlines()[0]}. Download it again, "
            "or give a folder that holds train/CLASS/ and test/CLASS/."
        ) from error


def _read_files(path: Path) -> dict[str, bytes]:
    wanted = _PYTHON_FILES + _BINARY_FILES
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in wanted if (path / name).is_file()}
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and member.size <= _LARGEST_FILE:
                files[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    return files


def _unpickle(data: bytes) -> Any:
    # The files come from Python 2, whose strings hold the arrays' raw bytes.
    return _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()


def _named(rows: np.ndarray, labels: Any, names: list[str]) -> tuple[list[np.ndarray], list[str]]:
    if rows.dtype != np.uint8 or rows.shape != (len(labels), _PIXELS):
        raise ValueError(f"its pixels are {rows.dtype} {rows.shape} for {len(labels)} labels")
    images = np.ascontiguousarray(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    name_of = dict(enumerate(names))
    return list(images), [name_of[int(label)] for label in labels]
