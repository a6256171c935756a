"""Extraction beside torchvision, onnxruntime and OpenVINO: speed and its targets.

OpenVINO takes part if it is installed (the `openvino` extra), with its telemetry off.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from extraction_peers import BATCH, HAS_OPENVINO, eager, runtimes
from extraction_tools import exported, sample, start, table
from PIL import Image
from sklearn.datasets import load_sample_images

from fcil_datasets.splits import Split, load_dataset
from fcil_edge.inference.extractor import Extractor
from fcil_export.comparison.timing import Embed, speeds
from fcil_export.presets import PRESETS
from fcil_export.settings import DEFAULT_SIZE
from fcil_fleet.simulation.defaults import digits
from fcil_proto.commands.running import run


def small_files(split: Split, folder: Path, count: int) -> list[Path]:
    paths = [folder / f"{number}.png" for number in range(count)]
    for path, image in zip(paths, split.images, strict=False):
        (Image.open(image) if isinstance(image, Path) else Image.fromarray(image)).save(path)
    return paths


def large_files(folder: Path) -> list[Path]:
    """A batch of 12-megapixel JPEGs: real photos enlarged, with a sensor's noise added."""
    paths = []
    for number, photo in enumerate(load_sample_images().images):
        pixels = np.asarray(Image.fromarray(photo).resize((4000, 3000)))
        noise = np.random.default_rng(number).integers(-8, 9, (3000, 4000, 1), np.int16)
        paths.append(folder / f"{number}.jpg")
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(paths[-1], quality=90)
    return paths * (BATCH // len(paths))


def ours(file: Path, name: str) -> dict[str, Embed]:
    """`Extractor.embed` on `file`, with each installed provider for a CPU."""
    providers = ["cpu", "openvino", "openvino-bfloat16"] if HAS_OPENVINO else ["cpu"]
    return {
        f"Extractor.embed, {provider}, {name}": Extractor(file, provider=provider).embed
        for provider in providers
    }


def measure(split: Split, folder: Path, quick: bool) -> None:
    file = exported(folder, calibration=split.images[: 64 if quick else 256])
    default, peers = ours(file, "default file"), runtimes(file)
    fast = ours(exported(folder, **PRESETS["fast"]), "fast preset")
    smaller = ours(exported(folder, **{**PRESETS["fast"], "size": 128}), "fast preset at 128 px")
    torchvision = {"torchvision eager, float32": eager(DEFAULT_SIZE)}
    rivals = {**default, **fast, **smaller, **peers, **torchvision}

    pictures, photos = small_files(split, folder, 5 * BATCH), large_files(folder)
    small = speeds(rivals, pictures, 3 if quick else 9)
    large = speeds(rivals, photos, 1 if quick else 3)
    megabytes = np.mean([photo.stat().st_size for photo in photos]) / 1e6
    print(f"Speeds are images per CPU-second. The 12 MP JPEGs average {megabytes:.1f} MB.")
    table(
        ["Case", "Small PNGs", "12 MP JPEGs"],
        [[name, f"{small[name]:.1f}", f"{large[name]:.1f}"] for name in rivals],
    )

    def ratio(speed: dict[str, float], first: Iterable[str], second: Iterable[str]) -> float:
        return max(speed[name] for name in first) / max(speed[name] for name in second)

    targets = [
        ("Times torchvision, small", ratio(small, default, torchvision), 2.8),
        ("Times torchvision, 12 MP", ratio(large, default, torchvision), 4),
        ("Times the fastest peer on the same file, small", ratio(small, default, peers), 1),
        ("Times the fastest peer on the same file, 12 MP", ratio(large, default, peers), 1),
        ("fast: times the fastest peer on the default file, small", ratio(small, fast, peers), 1.5),
        ("The same at 128 px", ratio(small, smaller, peers), 2),
    ]
    table(
        ["Target, with the best provider", "Measured", "At least", "Met"],
        [[name, f"{got:.2f}", goal, "yes" if got >= goal else "NO"] for name, got, goal in targets],
    )
    if HAS_OPENVINO:
        for name, providers in ("default file", default), ("fast preset", fast):
            exact, *others = (embed(pictures) for embed in providers.values())
            lengths = np.linalg.norm(exact, axis=1)
            gaps = (f"{np.mean(np.linalg.norm(x - exact, axis=1) / lengths):.1%}" for x in others)
            print(f"{name}: OpenVINO's features differ from cpu's by {' and '.join(gaps)}.")


def benchmark(arguments: argparse.Namespace) -> None:
    data = load_dataset(arguments.data) if arguments.data else digits()
    split = sample(data.train, 100)
    start("torch", *["openvino"] * HAS_OPENVINO)
    if not HAS_OPENVINO:
        print("OpenVINO is not installed, and may be the fastest peer: add the extra.")
    with tempfile.TemporaryDirectory() as folder:
        measure(split, Path(folder), arguments.quick)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="CIFAR-100 (default: digits)")
    parser.add_argument("--quick", action="store_true", help="fewer turns")
    parser.set_defaults(run=benchmark)
    run(parser, "all")
