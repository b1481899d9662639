import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from tta_bench import InputError
from tta_bench.models.detector import Backbone, Detector
from tta_bench.models.segformer import SegformerDecoder
from tta_bench.ops.resampling import add_upsampled

CPU = torch.device("cpu")


def interpolate_bilinear(maps, size):
    return F.interpolate(maps, size=size, mode="bilinear", align_corners=False)


def apply_literal_decoder(decoder, features):
    levels = [
        interpolate_bilinear(project(f), features[0].shape[2:])
        for project, f in zip(decoder.project, features, strict=True)
    ]
    return decoder.classify(F.relu(decoder.norm(decoder.fuse(torch.cat(levels, 1)))))


@pytest.mark.parametrize("training", [False, True])
def test_the_folded_decoder_is_the_literal_one_in_values_and_gradients(training):
    torch.manual_seed(0)
    decoder = SegformerDecoder([5, 7, 9, 11], width=16).double().train(training)
    features = [torch.randn(2, c, h, h + 1).double() for c, h in [(5, 25), (7, 13), (9, 7), (11, 4)]]
    folded, literal = decoder(features), apply_literal_decoder(decoder, features)
    torch.testing.assert_close(folded, literal, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(out.square().mean(), list(decoder.parameters())) for out in (folded, literal)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_upsampling_by_matrices_is_bilinear_interpolation(seed):
    torch.manual_seed(seed)
    base, *levels = (torch.randn(2, 3, *torch.randint(1, 30, (2,)).tolist()) for _ in range(4))
    expected = base + sum(interpolate_bilinear(level, base.shape[2:]) for level in levels)
    torch.testing.assert_close(add_upsampled(base, levels), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "resnet50_os8", "swin_tiny", "hrnet18", "fdrnet", "mobilenetv3_small_100"]
)
@pytest.mark.parametrize("size", [250, 400])
def test_every_backbone_works_at_indivisible_sizes_and_the_fast_path_is_the_plain_one(name, size):
    plain = Backbone.from_name(name).build(size, {}, pretrained=False).eval()
    fast = copy.deepcopy(plain).move_to_device(CPU, 64)
    images = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, logits = plain(images), fast(images)
    assert logits.shape == (1, 1, size, size)
    torch.testing.assert_close(logits, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def test_hrnet_matches_timm_at_a_supported_size():
    patched = Backbone.from_name("hrnet18").build(64, {}, pretrained=False).eval().encoder.model
    original = timm.create_model("hrnet_w18", features_only=True, feature_location="", out_indices=(1, 2, 3, 4)).eval()
    original.load_state_dict(patched.state_dict())
    images = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(patched(images), original(images))


def test_a_network_that_cannot_take_channels_last_still_runs():
    class ViewingConv(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1).view(len(images), 2, 8, 8)[:, 0]

    assert Detector(ViewingConv(3, 2, 1)).move_to_device(CPU, 8)(torch.rand(2, 3, 8, 8)).shape == (2, 1, 8, 8)


def test_pretrained_weights_come_from_a_local_file(tmp_path):
    weights = timm.create_model("resnet18").state_dict()
    save_file(weights, tmp_path / "mine.safetensors")
    model = Backbone.from_name("resnet18").build(
        64, {"weights": str(tmp_path / "mine.safetensors")}, pretrained=True, seed=9
    )
    assert torch.equal(model.encoder.model.layer4[1].conv2.weight, weights["layer4.1.conv2.weight"])


@pytest.mark.parametrize("name", ["resnet18", "hrnet18"])
def test_weights_of_another_model_are_an_error_and_never_a_random_start(tmp_path, name):
    save_file({"something": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=r"Failed to load pretrained weights for .* from the file"):
        Backbone.from_name(name).build(64, {"weights": str(tmp_path / "other.safetensors")}, pretrained=True)
