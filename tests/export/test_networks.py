"""Real timm and torchvision networks, through the command."""

import os
import re
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize, to_tensor

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.runtime import import_onnxruntime
from fcil_export.networks import MobileNetFeatures, ResNetFeatures

HUB_WEIGHTS = "timm/resnet18.a1_in1k"  # These quantise badly, which suits a test.


def imagenet_input(photos):
    batch = torch.stack([to_tensor(photo.copy()) for photo in photos])
    return normalize(batch, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def hub_export(photo_folder, tmp_path_factory):
    """An int8 file from the hub, written by a process of its own, and what that printed."""
    path = tmp_path_factory.mktemp("hub") / "extractor.onnx"
    command = [sys.executable, "-c", "from fcil_export.cli import main; main()", "-o", path]
    command += ["--weights", HUB_WEIGHTS, "--size", "64", "--calibration", photo_folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return path, done


def test_the_export_is_one_small_file_with_no_local_paths(hub_export):
    path, _ = hub_export
    assert list(path.parent.iterdir()) == [path]
    content = path.read_bytes()
    assert len(content) < 12e6
    for leak in sysconfig.get_path("purelib"), str(path.parent), 'File "', "networks.py":
        assert leak.encode() not in content
    onnx.checker.check_model(path, full_check=True)


def test_the_agreement_is_printed_and_true(hub_export, photos):
    path, done = hub_export
    assert float(re.search(r"Cosine .* mean (\S+),", done.stdout)[1]) >= 0.98
    assert "onnx" not in done.stderr.lower()
    extractor = Extractor(path)
    assert (extractor.info.precision, extractor.info.dim) == ("int8", 1408)
    resnet = timm.create_model(HUB_WEIGHTS.removeprefix("timm/"), pretrained=True)
    source = ResNetFeatures(resnet, "wide").eval()
    features = torch.from_numpy(extractor.embed(photos))
    assert torch.cosine_similarity(features, source(imagenet_input(photos))).mean() >= 0.98


def test_the_batch_size_is_free_in_plain_onnxruntime(hub_export, photos):
    session = import_onnxruntime().InferenceSession(hub_export[0])
    one, seven = (session.run(None, {"images": np.array(photos[:n])})[0] for n in (1, 7))
    assert seven.shape == (7, 1408)
    assert np.allclose(seven[:1], one, atol=1e-4)


@pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")
def test_openvino_agrees_with_onnxruntime_on_an_int8_network(hub_export, photos):
    first, second = (
        torch.from_numpy(Extractor(hub_export[0], provider=provider).embed(photos))
        for provider in ("cpu", "openvino")
    )
    assert torch.cosine_similarity(first, second).min() >= 0.99


def test_int8_weights_cannot_saturate_without_vnni(hub_export):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(hub_export[0]).graph.initializer)
    weights = [tensor for tensor in tensors if tensor.ndim == 4]
    assert len(weights) == 20
    for tensor in weights:  # A pair of products must fit a signed 16-bit sum.
        assert tensor.dtype == np.uint8 or 2 * 255 * np.abs(tensor.astype(int)).max() < 2**15


def test_a_torchvision_checkpoint_gives_torchvisions_features(export, output, photos, tmp_path):
    model = torchvision.models.resnet18(num_classes=7)
    model(imagenet_input(photos))  # Moves the batch norms off their defaults.
    torch.save(model.state_dict(), tmp_path / "mine.pth")
    export("--weights", tmp_path / "mine.pth", "--features", "last", "--size", 64)
    model.fc = torch.nn.Identity()
    expected = model.eval()(imagenet_input(photos)).detach()
    assert np.allclose(Extractor(output).embed(photos), expected, atol=1e-3)
    assert os.fsencode(tmp_path) not in output.read_bytes()


@pytest.mark.parametrize(
    ("architecture", "features", "dim", "negative"),
    [
        ("test_vit", "wide", 64 + 64, True),
        ("test_convnext", "wide", 32 + 48 + 64, True),
        ("test_resnet", "fast", 48 + 192 + 48, False),
    ],
)
def test_other_timm_models_export_in_int8(
    architecture, features, dim, negative, export, output, photos, photo_folder, tmp_path
):
    weights = tmp_path / "weights.safetensors"
    save_file(timm.create_model(architecture).state_dict(), weights)
    network = "--weights", weights, "--architecture", architecture, "--features", features
    export(*network, "--size", 64, "--calibration", photo_folder)
    extractor = Extractor(output)
    rows = extractor.embed(photos)
    assert (extractor.info.precision, rows.shape[1], rows.min() < 0) == ("int8", dim, negative)
    assert np.allclose(extractor.embed(photos[5]), rows[5], atol=1e-3)


def test_wide_features_are_centre_weighted_means_of_equal_size():
    model = timm.create_model("resnet18").eval()
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        parts = ResNetFeatures(model, "wide")(images).split([128, 256, 512, 512], 1)
        side = torch.tensor([5.0, 9.0, 5.0])  # x(1 - x) at 1/6, 1/2 and 5/6, times 36.
        last = (model.forward_features(images) * torch.outer(side, side)).sum((2, 3))
    assert torch.allclose(torch.stack([part.square().mean(1) for part in parts]), torch.ones(1))
    assert torch.allclose(parts[-1], last / last.square().mean(1, True).sqrt(), atol=1e-5)
    assert not any(layer._forward_hooks for layer in model.modules())


def test_features_in_halves_tell_up_from_down_but_not_left_from_right():
    model = timm.create_model("resnet18").eval()
    images, halves = torch.randn(2, 3, 64, 64), ResNetFeatures(model, "halves")
    with torch.no_grad():
        features, mirrored = halves(images), halves(images.flip(3))
        maps = model.forward_features(images) + model.forward_features(images.flip(3))
    top, bottom = maps.sum(3).unbind(2)
    last = torch.cat([9 * top + bottom, top + 9 * bottom], 1)  # The squares of 3/4 and 1/4.
    assert features.shape == (2, 2 * (128 + 256 + 256 + 512 + 512))
    assert torch.allclose(features, mirrored, atol=1e-5)
    assert torch.cosine_similarity(features[:, -1024:], last).min() > 0.99999


def test_fast_features_leave_out_the_last_block():
    model = timm.create_model("resnet18").eval()
    model.layer4[-1].forward = None
    assert ResNetFeatures(model, "fast")(torch.randn(2, 3, 64, 64)).shape == (2, 1408)


def test_a_mobilenets_fast_features_end_with_its_last_maps():
    model = timm.create_model("mobilenetv4_conv_small").eval()
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        parts = MobileNetFeatures(model)(images).split([96, 96, 128, 128, 960], 1)
        last = model.forward_features(images).mean((2, 3))  # 2 x 2 cells have equal weights.
    assert torch.cosine_similarity(parts[-1], last, eps=1e-20).min() > 0.9999


def test_the_fast_preset_stays_float32_with_calibration_images(export, output, photo_folder):
    export("--preset", "fast", "--calibration", photo_folder)
    info = Extractor(output).info
    assert (info.precision, info.size, info.dim) == ("float32", 160, 1408)


def test_a_checkpoint_cannot_run_code(refusal, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"conv1.weight": Payload()}, tmp_path / "bad.pth")
    assert "more than tensors" in refusal("--weights", tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_another_network_is_refused(refusal, tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    weights = "--weights", tmp_path / "vit.pth"
    assert "with --architecture" in refusal(*weights)
    assert "Only a ResNet" in refusal(*weights, "--architecture", "test_vit", "--features", "fast")
    assert "in halves" in refusal(*weights, "--architecture", "test_vit", "--features", "halves")
    assert "another size" in refusal(*weights, "--architecture", "test_vit", "--size", 8)
