import hashlib
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.openvino_runtime import import_openvino
from fcil_edge.inference.runtime import import_onnxruntime
from fcil_export.package import package
from fcil_proto.errors import ExtractorError, ImageError, InputError, MissingExtraError
from fcil_proto.extractor import FORMAT, read_info

SIZE = 128  # At this size a batch holds few images, so short lists span several.
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def graph(last_step="features = Identity(colour)"):
    """An extractor whose features are an image's mean colour."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        mean (uint8[N, {SIZE}, {SIZE}, 3] images) => (float[N, 3] features) {{
            pixels = Cast<to = 1>(images)
            colour = ReduceMean<axes = [1, 2], keepdims = 0>(pixels)
            {last_step}
        }}""")


MODEL = package(graph(), name="mean colour", size=SIZE)


def grey(level):
    return np.full((5, 7, 3), level, np.uint8)


def described(model=None, **changes):
    """A graph under MODEL's description, with changes."""
    model = model or graph()
    description = json.loads(onnx.load_from_string(MODEL).metadata_props[0].value) | changes
    onnx.helper.set_model_props(model, {"fcil": json.dumps(description)})
    return model.SerializeToString()


with_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")


@pytest.fixture(scope="module", params=["cpu", pytest.param("openvino", marks=with_openvino)])
def provider(request):
    return request.param


@pytest.fixture(scope="module", params=[1, 3], ids=["one thread", "three threads"])
def extractor(request, provider):
    return Extractor(MODEL, request.param, provider)


def test_a_file_describes_itself(tmp_path):
    (tmp_path / "x.onnx").write_bytes(MODEL)
    extractor = Extractor(str(tmp_path / "x.onnx"))
    assert (extractor.info.name, extractor.info.dim) == ("mean colour", 3)
    assert extractor.sha256 == hashlib.sha256(MODEL).hexdigest()


def test_one_image_many_or_none(extractor):
    features = extractor.embed(Image.new("RGB", (9, 4), (10, 20, 30)))
    assert features.dtype == np.float32
    assert features.tolist() == [[10, 20, 30]]
    assert extractor.embed(np.array([grey(1), grey(2)]))[:, 0].tolist() == [1, 2]
    assert extractor.embed([]).shape == (0, 3)


@quick
@given(st.lists(st.none() | st.integers(0, 255), max_size=50))
def test_each_result_keeps_its_place_among_unreadable_images(extractor, levels):
    results = extractor.stream(b"junk" if level is None else grey(level) for level in levels)
    assert [None if isinstance(row, ImageError) else row[0] for row in results] == levels


def test_embed_raises_for_an_unreadable_image(extractor, tmp_path):
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        extractor.embed([grey(1), tmp_path / "gone.jpg"])
    with pytest.raises(ImageError, match="channels-first"):
        extractor.embed(np.zeros((2, 3, 8, 8), np.uint8))


def test_a_camera_may_reuse_its_buffer_and_its_file(extractor, tmp_path):
    def camera():
        frame = np.empty((SIZE, SIZE, 3), np.uint8)
        for level in range(20):
            frame[:] = level
            yield frame
            Image.fromarray(frame).save(tmp_path / "frame.bmp")
            yield tmp_path / "frame.bmp"

    assert extractor.embed(camera())[:, 0].tolist() == sorted([*range(20)] * 2)


def test_an_endless_source_is_read_a_little_ahead_on_the_calling_thread(extractor):
    readers = []

    def endless():
        while True:
            readers.append(threading.current_thread())
            yield grey(0)

    stream = extractor.stream(endless())
    assert len(list(itertools.islice(stream, 3))) == 3
    stream.close()
    assert len(readers) < 150
    assert set(readers) == {threading.current_thread()}
    assert not [t for t in threading.enumerate() if t.name.startswith("fcil-extractor")]


def test_threads_may_share_an_extractor(extractor):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda level: extractor.embed([grey(level)] * 20), range(8))
    assert [set(rows.ravel()) for rows in results] == [{level} for level in range(8)]


def test_a_graph_whose_batches_mix_images_gets_one_at_a_time():
    mixing = "all = ReduceMean<axes = [0]>(colour) features = Add(colour, all)"
    extractor = Extractor(package(graph(mixing), name="mixing", size=SIZE))
    assert extractor.embed([grey(1), grey(50)])[:, 0].tolist() == [2, 100]


def test_features_that_are_not_finite_are_refused():
    extractor = Extractor(package(graph("features = Log(colour)"), name="log", size=SIZE))
    with pytest.raises(ExtractorError, match="NaN or infinity"):
        extractor.embed([grey(0)])


@pytest.mark.parametrize(
    ("kind", "rounding", "fault"),
    [
        ({"precision": "float32"}, 1.001, 1.02),
        ({"precision": "fp16"}, 1.02, 1.08),
        ({"precision": "int8"}, 1.08, 1.15),
        ({"precision": "int8", "batchable": False}, 1.15, 1.3),
    ],
)
def test_the_probe_allows_for_rounding_and_no_more(kind, rounding, fault, provider):
    def off_by(factor):
        step = f"factor = Constant<value_float = {factor}>() features = Mul(colour, factor)"
        return Extractor(described(graph(step), **kind), provider=provider)

    assert off_by(rounding).embed(grey(1))[0, 0] == pytest.approx(rounding)
    with pytest.raises(ExtractorError, match="fails its probe"):
        off_by(fault)


@with_openvino
def test_bfloat16_has_its_own_tolerance_only_where_the_processor_has_it():
    def off_by(factor):
        step = f"factor = Constant<value_float = {factor}>() features = Mul(colour, factor)"
        return Extractor(described(graph(step)), provider="openvino-bfloat16")

    capabilities = import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    rounding, fault, remedy = (
        (1.05, 1.2, "'openvino' provider") if "BF16" in capabilities else (1.005, 1.05, "float32")
    )
    assert off_by(rounding).embed(grey(100))[0, 0] == pytest.approx(100 * rounding, rel=0.02)
    with pytest.raises(ExtractorError, match=f"fails its probe.*{remedy}"):
        off_by(fault)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no-such-file.onnx", "Cannot read the extractor no-such-file"),
        (b"<html>Not found</html>", "not a whole ONNX file"),
        (MODEL[:-5], "not a whole ONNX file"),
        (graph().SerializeToString(), "no fcil extractor description"),
        (described(format=FORMAT + 1), "Upgrade fcil"),
        (described(dim=4), "description is damaged"),
        (described(space="../x"), "description is damaged"),
        (described(size=64), "failed to run"),
        (MODEL.replace(b"Cast", b"Cost"), "[Cc]annot load the extractor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(source, message, provider):
    with pytest.raises(ExtractorError, match=message):
        Extractor(source, provider=provider)


@settings(quick, max_examples=200)
@given(st.integers(0, len(MODEL) - 1), st.binary(max_size=12))
def test_a_damaged_description_is_read_or_refused(position, junk):
    try:
        info = read_info(MODEL[:position] + junk + MODEL[position + len(junk) :])
    except ExtractorError:
        return
    assert len(info.probe.features) == 4 * info.dim


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"provider": "gpu"}])
def test_a_wrong_setting_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Extractor(MODEL, **options)


CUDA = "CUDAExecutionProvider"
without_cuda = pytest.mark.skipif(
    CUDA in import_onnxruntime().get_available_providers(), reason="onnxruntime has CUDA"
)


@without_cuda
def test_cuda_in_a_cpu_build_is_an_error_with_the_remedy():
    with pytest.raises(ExtractorError, match=r"no CUDA provider.*'gpu' extra"):
        Extractor(MODEL, provider="cuda")


@without_cuda
def test_cuda_that_is_listed_but_cannot_start_never_runs_on_the_cpu(monkeypatch):
    runtime = import_onnxruntime()
    session = runtime.InferenceSession
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime, "InferenceSession", lambda model, *_, **__: session(model))
    with pytest.raises(ExtractorError, match=r"could not start.*nvidia-smi"):
        Extractor(MODEL, provider="cuda")


def test_int8_on_cuda_is_refused():
    with pytest.raises(ExtractorError, match="--precision fp16"):
        Extractor(described(precision="int8"), provider="cuda")


@pytest.mark.parametrize(("module", "name"), [("onnxruntime", "cpu"), ("openvino", "openvino")])
def test_a_missing_runtime_gives_the_install_command(module, name, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"\[{name}\]"):
        Extractor(MODEL, provider=name)


def test_a_device_is_silent_loads_no_export_library_and_turns_telemetry_off():
    script = """
import os, sys
from fcil_edge.inference.extractor import Extractor
Extractor(sys.stdin.buffer.read())
print(os.environ["ORT_DISABLE_TELEMETRY"], {"torch", "onnx", "sklearn"} & sys.modules.keys())
"""
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", script], input=MODEL, env=env, capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"1 set()", b"")


@with_openvino
def test_openvino_is_silent_needs_no_onnxruntime_and_turns_telemetry_off():
    script = """
import os, sys
# Checked before the import, which would report at once, so that a failure sends nothing.
def on_import(event, details):
    if event == "import" and details[0] == "openvino":
        assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
sys.addaudithook(on_import)
from fcil_edge.inference.extractor import Extractor
Extractor(sys.stdin.buffer.read(), provider="openvino")
from openvino_telemetry import Telemetry
print(Telemetry.opted_out_by_env(), "onnxruntime" in sys.modules)
"""
    env = {key: value for key, value in os.environ.items() if key != "OPENVINO_TELEMETRY_OPTOUT"}
    done = subprocess.run([sys.executable, "-c", script], input=MODEL, env=env, capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"True False", b"")


@with_openvino
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_openvino_starts_no_thread_and_a_forked_child_can_embed_and_exit():
    script = """
import os, signal, sys, numpy, psutil
from fcil_edge.inference.extractor import Extractor
images = numpy.full((20, 8, 8, 3), 7, numpy.uint8)
before = psutil.Process().num_threads()
extractor = Extractor(sys.stdin.buffer.read(), provider="openvino")
extractor.embed(images)
started = psutil.Process().num_threads() - before
if os.fork():
    print(started, os.wait()[1])
else:
    signal.alarm(20)
    print(extractor.embed(images).mean())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], input=MODEL)
    assert printed.split() == [b"7.0", b"0", b"0"]
