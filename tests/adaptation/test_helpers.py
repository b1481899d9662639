"""The parts that methods share."""

import literal
import pytest
import torch
from tiny import generate_images
from torch.testing import assert_close

from tta_bench import (
    LowFrequencies,
    Views,
    Weights,
    aligned_logits,
    channel_moments,
    compute_quantile,
    distort,
    entropy,
    last_stage,
    mean_prediction,
)
from tta_bench.adaptation.distortion import _blur_images
from tta_bench.models.detector import Backbone


@pytest.fixture(autouse=True)
def seeded_generator():
    torch.manual_seed(0)


def test_entropy_equals_the_bernoulli_entropy_and_is_finite_at_the_extremes():
    logits = torch.tensor([-1e4, -30, -2, 0, 0.5, 30, 1e4], requires_grad=True)
    assert_close(
        entropy(logits).double(), torch.distributions.Bernoulli(logits=logits.double()).entropy(), atol=1e-6, rtol=0
    )
    assert torch.autograd.grad(entropy(logits).sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize(("height", "width"), [(32, 32), (37, 50)])
def test_views_map_back_to_the_same_pixels(height, width):
    """The image holds each pixel's own coordinates, which bilinear sampling keeps exactly."""
    grid = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")).float()
    images, views = grid.expand(64, -1, -1, -1), Views.draw(64)
    assert_close(
        views.of(images).double(), literal.sample_affine(images, views.scale, views.offset)[0], atol=1e-4, rtol=0
    )
    seen = views.seen(images)
    error = (views.back(views.of(images)) - images).abs() * seen
    inner = -torch.nn.functional.max_pool2d(-torch.nn.functional.pad(seen.float(), [1] * 4), 3, 1) > 0
    assert error.max() < 0.5  # at a view's border, where its edge pixel is repeated
    assert (error * inner).max() < 1e-4
    assert_close(seen.double().mean((1, 2, 3)), views.scale.abs().prod(1), atol=0.06, rtol=0)


def test_views_are_drawn_as_the_paper_says():
    views = Views.draw(4000)
    enlargement = 1 / views.scale.abs()
    assert 1.05 <= enlargement.min() < 1.051 and 1.199 < enlargement.max() <= 1.2
    assert abs(torch.corrcoef(enlargement.T)[0, 1]) < 0.05
    assert (views.scale < 0).double().mean(0).tolist() == pytest.approx([0, 0.5], abs=0.03)
    assert (views.scale.abs() + views.offset.abs()).max() <= 1


@pytest.mark.parametrize(("size", "sides"), [(256, [192, 256, 320]), (224, [160, 224, 288]), (100, [75, 100, 125])])
def test_scaled_views_keep_a_multiple_of_32(size, sides):
    input_sides, images = [], generate_images(size=size)
    logits = aligned_logits(lambda batch: input_sides.append(batch.shape[-1]) or batch[:, :1], images)
    assert input_sides[::2] == input_sides[1::2] == sides
    assert_close(logits, images[:, :1].expand_as(logits), atol=0.02, rtol=0)


def test_the_mean_prediction_keeps_very_confident_logits():
    logits = torch.tensor([[0.0, 40, -1e4], [2, 40, -1e4]])
    mean = mean_prediction(logits, torch.tensor([[3.0], [1]]))
    assert mean[:2].tolist() == pytest.approx([torch.tensor(0.75 * 0.5 + 0.25 * 0.880797).logit().item(), 40], rel=1e-5)
    assert -1e4 < mean[2] < -40


@pytest.mark.parametrize("side", [1, 2, 5])
def test_low_frequencies_are_those_of_the_fft(side):
    image, gain = torch.rand(3, 33, 40), torch.randn(3, side, side)
    expected, amplitudes = literal.apply_prompt(image, 1 + gain.double())
    low = LowFrequencies(image, side)
    assert_close(low.amplified(gain).double(), expected, atol=1e-5, rtol=0)
    assert_close(low.coefficients.abs().double(), amplitudes, atol=1e-3, rtol=1e-5)
    assert torch.equal(low.amplified(0 * gain), image)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (6, 3)])
def test_channel_moments_and_their_gradients(shape):
    maps, weights = (3 + torch.randn(shape)).requires_grad_(), torch.randn(2, 3)
    actual = torch.stack(channel_moments(maps))
    expected = torch.stack(torch.var_mean(maps.transpose(0, 1).flatten(1), 1, correction=0)[::-1])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad((moments * weights).sum(), maps) for moments in (actual, expected)))


def test_distortion_changes_values_and_moves_nothing():
    images = torch.full((64, 3, 20, 30), 0.2)
    images[..., 15:] = 0.6
    distorted = distort(images)
    assert distorted.min() >= 0 and distorted.max() <= 1 and (distorted - images).abs().mean() > 0.05
    assert distorted.mean((0, 1, 2)).diff().argmax() == 14


def test_the_blur_is_gaussian():
    from torchvision.transforms.functional import gaussian_blur

    images = torch.rand(1, 3, 20, 24)
    blurred = _blur_images(images, torch.tensor([1.2, 1.2, 1e-3]))
    assert_close(blurred[:, :2, 4:-4, 4:-4], gaussian_blur(images, 9, 1.2)[:, :2, 4:-4, 4:-4])
    assert_close(blurred[:, 2], images[:, 2])


def test_every_weight_is_as_likely_to_be_loaded():
    parameters = [torch.zeros(3), torch.zeros(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)]
    weights, hits = Weights(parameters), 0
    others = [1 + torch.arange(tensor.numel()).float().view(tensor.shape) for tensor in parameters]
    for _ in range(2000):
        weights.load([0 * tensor for tensor in others])
        weights.load_some(others, 0.3)
        hits += weights.vector() / literal.flatten_tensors(others)
    assert torch.equal(hits, hits.round())
    assert (hits / 2000 - 0.3).abs().max() < 0.04


def test_moved_weights_come_back_exactly_even_after_an_error():
    weights = Weights([torch.nn.Parameter(torch.rand(3)), torch.nn.Parameter(torch.rand(2, 2))])
    before, step = weights.vector(), 1e3 * torch.rand(7)
    with pytest.raises(KeyError), weights.moved(step):
        assert torch.equal(weights.vector(), before + step)
        raise KeyError
    assert torch.equal(weights.vector(), before)


@pytest.mark.parametrize(
    ("backbone", "name"),
    [
        ("resnet18", "model.layer4"),
        ("swin_tiny", "model.layers_3"),
        ("hrnet18", "model.stage4"),
        ("fdrnet", "blocks.24"),
    ],
)
def test_the_last_stage_of_each_family(backbone, name):
    with torch.device("meta"):
        encoder = Backbone.from_name(backbone).build(224, {}, pretrained=False).encoder
    assert last_stage(encoder) is encoder.get_submodule(name)


@pytest.mark.parametrize("count", [1, 2, 201, 1000])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.3, 0.5, 0.995, 1])
def test_quantile_equals_torch_quantile(count, fraction):
    values = torch.randn(count, 1)
    assert_close(compute_quantile(values, fraction), values.quantile(fraction))
