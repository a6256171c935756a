import pytest
import torch
import torchvision

from fcil_backbone.network import NORMALISATION, Network, calibration_network, load_pretrained
from fcil_backbone.settings import Training
from fcil_proto.errors import InputError


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    model, path = torchvision.models.resnet18().eval(), tmp_path_factory.mktemp("weights") / "r.pt"
    torch.save(model.state_dict(), path)
    model.fc = torch.nn.Identity()
    return model, str(path)


def test_the_7x7_network_is_torchvisions(published):
    model, path = published
    network = Network(Training(stem=7), 2)
    load_pretrained(network.extractor, path)
    pixels = torch.randint(256, (2, 3, 40, 40), dtype=torch.uint8)
    normalise = torchvision.transforms.Normalize(NORMALISATION.mean, NORMALISATION.std)
    expected = model(normalise(pixels / 255))
    torch.testing.assert_close(network.embed(pixels), expected, atol=1e-4, rtol=1e-4)


def test_a_3x3_stem_and_attention_fine_tune_the_rest(published):
    model, path = published
    extractor = Network(Training(stem=3, attention=True), 2).extractor
    load_pretrained(extractor, path)
    assert extractor.conv1.weight.shape == (64, 3, 3, 3)
    assert torch.equal(extractor.layer4[1].conv2.weight, model.layer4[1].conv2.weight)
    with pytest.raises(InputError, match="--width 64"):
        load_pretrained(Network(Training(width=8), 2).extractor, path)


@pytest.mark.parametrize(("stem", "side"), [(3, 64), (4, 32), (7, 16)])
def test_a_resnet_10_has_one_block_a_stage_behind_any_stem(stem, side):
    resnet = Network(Training(width=8, depth=10, stem=stem), 2).extractor
    assert resnet.maxpool(resnet.conv1(torch.rand(1, 3, 64, 64))).shape == (1, 8, side, side)
    assert [len(getattr(resnet, f"layer{stage}")) for stage in range(1, 5)] == [1] * 4


def test_attention_takes_part_in_every_block():
    network = Network(Training(width=16, attention=True), 2)
    network.initialise(0)
    network.extractor(torch.rand(2, 3, 16, 16)).square().sum().backward()
    gates = [
        x for name, x in network.named_parameters() if name.endswith("spatial.conv.conv.weight")
    ]
    assert len(gates) == 8
    assert all(gate.grad.ne(0).any() for gate in gates)


def test_the_head_keeps_its_class_rows_and_predicts_from_upright_ones():
    settings = Training(width=8, rotations=True, mixes=1)
    earlier, later = Network(settings, 3), Network(settings, 7, new=4)
    later.copy_weights_from(earlier)
    assert (earlier.head.out_features, later.head.out_features) == (12 + 3, 28 + 6)
    assert torch.equal(later.head.weight[:12], earlier.head.weight[:12])
    later.head.bias.data[[8, 1, 28]] = torch.tensor([100.0, 200, 300])
    assert later.predict(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)).item() == 2


@pytest.mark.parametrize("hidden", [0, 8, 16])
def test_calibration_starts_as_the_identity_with_no_dead_unit(hidden):
    calibration, features = calibration_network(8, hidden, seed=0), torch.rand(5, 8)
    torch.testing.assert_close(calibration(features), features)
    assert len(calibration) == (2 if hidden else 1)
    calibration(features).sum().backward()
    assert calibration[-1].weight.grad.ne(0).all()
