"""What fcil costs on this device, measured with made-up images and a made-up head."""

import io
import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from fcil_edge.device import FLOOR
from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import Provider
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Examples
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.rounds.sgd import SgdRecipe
from fcil_proto.arrays import Array
from fcil_proto.commands.display import print_table
from fcil_proto.errors import InputError
from fcil_proto.head import Head, class_entry, transform
from fcil_proto.messages import Model, Weights

_FRAME = (640, 480)


def bench(arguments: Namespace) -> None:
    if arguments.extractor:
        file = arguments.extractor
    elif arguments.state and (files := sorted(arguments.state.glob("extractor-*.onnx"))):
        file = files[0]
    else:
        raise InputError("Give --extractor FILE, or the --state of a device that has synced.")
    figures = measure(
        file, arguments.threads, arguments.provider, arguments.classes, arguments.images
    )
    if arguments.json:
        print(json.dumps(figures))
    else:
        print_table(["Measure", "Value"], [(k.replace("_", " "), v) for k, v in figures.items()])


def measure(
    file: Path, threads: int, provider: Provider, classes: int, images: int
) -> dict[str, str | float | None]:
    """Measure what fcil costs on this device, and return the figures by name.

    The test has `images` 640 x 480 JPEGs of up to 10 classes, in a fleet that knows `classes`.
    """
    started = time.perf_counter()
    extractor = Extractor(file, threads, provider)
    loading = time.perf_counter() - started
    rng, info = np.random.default_rng(0), extractor.info
    frames = [_jpeg(rng) for _ in range(8)]
    started = time.perf_counter()
    raw = extractor.embed(frames[index % len(frames)] for index in range(max(images, FLOOR)))
    throughput = len(raw) / (time.perf_counter() - started)
    features = transform(raw, "sqrt-l2")
    labels = np.sort(np.arange(len(raw)) % min(classes, 10))
    head = made_up_head(rng, classes, info.dim)
    classifier, examples = Classifier.of(head), Examples([features], labels)
    latencies = [
        _seconds(lambda: classifier.predict(extractor.embed(frames[0]))) for _ in range(30)
    ]
    recipe = msgspec.to_builtins(SgdRecipe(epochs=10, batch=64, rate=0.1, decay=1e-5))
    warm_method, paper_method = method_named("fclpf-warm"), method_named("fclpf")
    warm = _seconds(lambda: warm_method.answer({"gradient": True}, head, examples, FLOOR))
    paper = _seconds(lambda: paper_method.answer(recipe, head, examples, FLOOR))
    return {
        "extractor": f"{info.name}, {info.precision}",
        "provider": extractor.provider,
        "threads": threads,
        "load_ms": round(1e3 * loading, 1),
        "predict_ms_median": round(1e3 * statistics.median(latencies), 2),
        "predict_ms_slowest": round(1e3 * max(latencies), 2),
        "images_per_second": round(throughput, 1),
        "fclpf_warm_round_ms": round(1e3 * warm, 1),
        "fclpf_round_ms": round(1e3 * paper, 1),
        "peak_memory_mib": _peak_memory(),
    }


def made_up_head(rng: np.random.Generator, classes: int, features: int) -> Head:
    rows = transform(rng.normal(size=(classes, features)), "sqrt-l2")
    entries = tuple(class_entry(n, str(n), 500, Array.of(row, 8)) for n, row in enumerate(rows))
    weights, bias = Weights(Array.of(rows, 4)), Array.of(np.zeros(classes))
    return Head(Model("", "sqrt-l2", entries, b"", weights, bias, 1, 0.25))


def _jpeg(rng: np.random.Generator) -> bytes:
    blotches = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
    content = io.BytesIO()
    blotches.resize(_FRAME, Image.Resampling.BICUBIC).save(content, "JPEG", quality=85)
    return content.getvalue()


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _peak_memory() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1)
