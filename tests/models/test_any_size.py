"""Backbones at sizes other than the pretrained one, and their cached constants."""

import copy

import pytest
import timm
import torch

from tta_bench import InputError, load_detector
from tta_bench.core.tasks import TaskSpec
from tta_bench.models.checkpoint import CheckpointInfo, save_checkpoint
from tta_bench.models.detector import Backbone
from tta_bench.models.encoders import TimmEncoder
from tta_bench.ops import constants
from tta_bench.ops.resampling import build_resizing_matrix, resize_maps

CPU = torch.device("cpu")


@pytest.mark.parametrize(("training_size", "size"), [(256, 128), (128, 256), (224, 256)])
@torch.no_grad()
def test_swin_checkpoint_computes_the_trained_function_at_another_size(tmp_path, training_size, size):
    model = Backbone.from_name("swin_tiny").build(training_size, {}, pretrained=False).eval()
    save_checkpoint(tmp_path / "swin", model, CheckpointInfo("swin_tiny", training_size))
    images = torch.rand(1, 3, size, size)
    assert torch.equal(load_detector(tmp_path / "swin", size)(images), model(images))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"depth": 4}),
        ("deit_tiny_distilled_patch16_224", {"depth": 4}),
        ("vit_small_patch14_dinov2", {"depth": 4, "embed_dim": 24}),
        ("hiera_tiny_224", {"embed_dim": 8, "stages": (1, 1, 1, 1)}),
        ("maxvit_pico_rw_256", {"depths": (1, 1, 1, 1)}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": (2, 2, 2, 2)}),
    ],
)
@torch.no_grad()
def test_encoder_matches_timm_at_the_pretrained_size_and_accepts_others(name, arguments):
    encoder = copy.deepcopy(TimmEncoder(name, 224, pretrained=False, **arguments)).eval()
    original = timm.create_model(name, features_only=True, out_indices=(-4, -3, -2, -1), **arguments).eval()
    original.load_state_dict(encoder.model.state_dict())
    images = torch.rand(1, 3, *encoder.pretrained_size)
    torch.testing.assert_close(encoder.model(images), original(images))
    for size in (50, 192, 280):
        coarsest = encoder(torch.rand(1, 3, size, size))[-1]
        assert coarsest.isfinite().all()
        assert coarsest.shape[-1] == pytest.approx(size / encoder.model.feature_info.reduction()[-1], abs=1)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_vit_resamples_its_position_embedding_as_timm_does(name):
    arguments = {"depth": 4, "embed_dim": 24}
    patched = TimmEncoder(name, 224, pretrained=False, **arguments).model.model
    original = timm.create_model(name, dynamic_img_size=True, **arguments)
    original.load_state_dict(patched.state_dict(), strict=False)
    for grid_size in ((5, 9), (37, 37), (40, 12)):
        patches = torch.rand(2, *grid_size, 24)
        torch.testing.assert_close(patched._pos_embed(patches), original._pos_embed(patches))


@pytest.mark.parametrize("name", ["swin_tiny", "hrnet18", "dinov2_small"])
@torch.no_grad()
def test_backbones_take_classes_and_a_non_square_size(name):
    task = TaskSpec(tuple("abcde"), metric="miou")
    model = Backbone.from_name(name).build((72, 100), {}, pretrained=False, task=task).move_to_device(CPU, (72, 100))
    logits = model(torch.rand(1, 3, 72, 100))
    assert logits.shape == (1, 5, 72, 100) and logits.isfinite().all()


def test_a_fixed_size_architecture_is_refused_with_its_size():
    backbone = Backbone.from_name("coatnet_pico_rw_224")
    with pytest.raises(InputError, match=r"fixed input size.*--size 224"):
        backbone.check_output(backbone.build(64, {}, pretrained=False), 64)


def test_a_full_cache_evicts_nothing_and_still_computes(monkeypatch):
    monkeypatch.setattr(constants, "_constants", {})
    monkeypatch.setattr(constants, "MAX_CACHED_BYTES", 16)
    cached = build_resizing_matrix(2, 2, CPU)
    assert build_resizing_matrix(2, 4, CPU).tolist() == [[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]]
    assert build_resizing_matrix(2, 4, CPU) is not build_resizing_matrix(2, 4, CPU)
    assert build_resizing_matrix(2, 2, CPU) is cached


def test_a_matrix_cached_in_inference_mode_supports_backward():
    maps = torch.ones(3, 3, requires_grad=True)
    with torch.inference_mode():
        resize_maps(maps, (11, 11))
    resize_maps(maps, (11, 11)).sum().backward()
    assert maps.grad.sum().item() == pytest.approx(121)


@pytest.mark.cuda
def test_a_matrix_is_not_cached_during_capture(monkeypatch):
    monkeypatch.setattr(constants, "_constants", {})
    device = torch.zeros(1, device="cuda").device
    build_resizing_matrix(2, 3, device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured = build_resizing_matrix(2, 4, device)
    assert build_resizing_matrix(2, 4, device) is not captured


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["resnet18", "resnet50_os8", "swin_tiny", "hrnet18", "fdrnet"])
@torch.no_grad()
def test_a_warm_cuda_forward_pass_does_not_synchronize(name, precision):
    model = Backbone.from_name(name).build(100, {}, pretrained=False)
    model.move_to_device(torch.device("cuda"), 100, precision)
    images = torch.rand(1, 3, 100, 100, device="cuda")
    expected = model(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = model(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(logits, expected) and model.memory_format == torch.channels_last
