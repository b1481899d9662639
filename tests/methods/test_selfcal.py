import itertools

import literal
import pytest
import torch
from tiny import CLASS_TASK, create_session, generate_images
from torch import nn

from tta_bench import colour_evidence, guided_filter
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec


def test_colour_evidence_is_the_log_odds_among_pixels_of_that_colour():
    image = torch.zeros(1, 3, 2, 4)
    image[..., 1, :] = 1
    probabilities = torch.tensor([[0.9, 0.9, 0.9, 0.3], [0.1, 0.1, 0.1, 0.5]])
    evidence = colour_evidence(image, probabilities.logit()[None, None])
    assert evidence.flatten().tolist() == pytest.approx([1.0986] * 4 + [-1.3863] * 4, abs=1e-3)  # 3 : 1, and 1 : 4


@pytest.mark.parametrize("seed", range(5))
def test_colours_give_no_foreground_evidence_without_foreground_pixels(seed):
    logits = -0.1 - 5 * generate_images(seed=seed + 10)[:, :1]
    assert colour_evidence(generate_images(seed=seed), logits).max() < 0


def test_the_guided_filter_against_a_fit_in_each_window():
    image, maps = generate_images(size=7), torch.randn(1, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    grey, total, count = image.mean(1)[0], torch.zeros(7, 7), torch.zeros(7, 7)
    for y, x in itertools.product(range(7), repeat=2):
        window = (slice(max(0, y - 2), y + 3), slice(max(0, x - 2), x + 3))
        guide, values = grey[window], maps[0, 0][window]
        slope = ((guide - guide.mean()) * values).mean() / (guide.var(correction=0) + 1e-3)
        total[window] += values.mean() + slope * (guide - guide.mean())
        count[window] += 1
    torch.testing.assert_close(guided_filter(image, maps, 2)[0, 0], total / count, atol=1e-4, rtol=0)


def test_an_image_in_which_the_source_predicts_no_shadow_keeps_the_sources_prediction():
    adapter = create_session("selfcal").adapter
    with torch.no_grad():
        adapter.model.decoder[-1].bias -= (adapter.model(generate_images()).max() + 0.1) / 8
        assert torch.equal(adapter.predict(generate_images()), adapter.model(generate_images()))


@torch.no_grad()
def test_selfcal_needs_no_batch_norm_and_treats_each_image_alone():
    adapter = create_session("selfcal", norm=lambda channels: nn.GroupNorm(2, channels)).adapter
    together = adapter.predict(generate_images(3))
    assert not torch.allclose(together, adapter.model(generate_images(3)), atol=0.1)
    assert torch.equal(together[2:], adapter.predict(generate_images(3)[2:]))


@torch.no_grad()
def test_with_every_part_off_it_is_the_source_model():
    off = {"level": 0, "source_weight": 1, "views": False, "colour": 0, "radius": 0}
    adapter = create_session("selfcal", **off).adapter
    source = adapter.model(generate_images(2))
    torch.testing.assert_close(adapter.predict(generate_images(2)), source.clamp(-6, 6), atol=1e-3, rtol=0)
    with_views = create_session("selfcal", **off | {"views": True}).adapter
    assert not torch.allclose(with_views.predict(generate_images(2)), source.clamp(-6, 6), atol=0.01)


def test_colour_evidence_of_classes_is_their_distribution_among_pixels_of_that_colour():
    image = torch.zeros(1, 3, 2, 2)
    image[..., 1, :] = 1
    probabilities = torch.tensor([[[0.7, 0.5], [0.1, 0.1]], [[0.2, 0.4], [0.1, 0.3]], [[0.1, 0.1], [0.8, 0.6]]])
    evidence = colour_evidence(image, probabilities.log()[None]).softmax(1)[0]
    torch.testing.assert_close(evidence, probabilities.mean(2, keepdim=True).expand(3, 2, 2), atol=1e-3, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(("task", "level"), [(SHADOW_TASK, 1), (TaskSpec(("tissue", "polyp")), 0), (CLASS_TASK, 0)])
def test_by_default_only_shadow_detection_removes_the_black_level(task, level):
    default, same, opposite = (
        create_session("selfcal", task=task, level=value).adapter.predict(generate_images())
        for value in (None, level, 1 - level)
    )
    assert torch.equal(default, same) and not torch.allclose(default, opposite, atol=0.01)


@torch.no_grad()
def test_selfcal_on_classes_against_its_steps():
    image, session = generate_images(size=(32, 48)), create_session("selfcal", task=CLASS_TASK, sure=50, radius=0.1)
    source = literal.compute_logits(literal.build_model(0, task=CLASS_TASK), image)
    trust = (1 - source.softmax(1)[:, 0]).logit().quantile(0.995) / 50
    assert 0.05 < trust < 0.95
    views = literal.compute_view_logits(literal.build_model(0.1, task=CLASS_TASK), image)[:4].mean(0)
    logits = ((1 - trust) * source + trust * views).float()
    logits = logits + 2 * colour_evidence(image, logits)
    expected = guided_filter(image, (logits - logits.amax(1, keepdim=True)).clamp(min=-6), 3)
    torch.testing.assert_close(session.predict(image, 0)[0], expected, atol=0.02, rtol=0)
