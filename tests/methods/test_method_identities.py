"""Where one method must equal another, and what particular methods must do at their edges."""

from dataclasses import dataclass

import pytest
import torch
from literal import flatten_tensors
from tiny import create_session, generate_images
from torch import nn
from torch.testing import assert_close

from tta_bench import Adapter, BlendedStatistics, NotApplicable
from tta_bench.adaptation.adapter import get_notes
from tta_bench.methods.intent import compute_balanced_entropy
from tta_bench.methods.tent import Tent
from tta_bench.sweep.sessions import start_session


class BiasedBatchStatistics(Adapter):
    """`bn` at prior 0, with the biased variance by which training-mode BatchNorm normalizes."""

    def setup(self):
        BlendedStatistics(self.model)


class TentWithOwnOptions(Tent):
    @dataclass(frozen=True)
    class Options:
        lr: float = 1e-3


def run_three_steps(method, images, **options):
    (prediction,) = create_session(method, **options).run_episode(images, "image", range(3, 4))
    return prediction.logits


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("method", "options", "other", "other_options"),
    [
        ("tent", {"lr": 0}, BiasedBatchStatistics, {}),
        ("bn", {"prior": 1e12}, "source", {}),
        ("tica", {"lr": 0, "freeze_statistics": True}, "source", {}),
        ("tica", {"fg": 0, "bg": 0}, "tica", {"lr": 0}),
        ("tica-released", {"map_back": True, "double_sigmoid": False}, "tica", {}),
        ("eata", {"penalty": 0}, "eta", {}),
        ("sar", {"lr": 0}, BiasedBatchStatistics, {}),
        ("sar", {"lr": 0.1, "reset_below": 1}, BiasedBatchStatistics, {}),
        ("grata", {"lr": 0}, BiasedBatchStatistics, {}),
        ("cotta", {"lr": 0, "confidence": 0.5}, "source", {}),
        ("intent", {"reach": 0}, "source", {}),
    ],
)
def test_identity(method, options, other, other_options, count):
    images = generate_images(count)
    assert_close(
        run_three_steps(method, images, **options),
        run_three_steps(other, images, **other_options),
        atol=1e-3,
        rtol=1e-4,
    )


def test_memo_without_steps_is_bn_on_one_image():
    assert_close(run_three_steps("memo", generate_images(), lr=0), run_three_steps("bn", generate_images()))


def test_cotta_teacher_equals_student_at_equal_weights_under_batch_statistics():
    teacher = run_three_steps("cotta", generate_images(), lr=0, confidence=0.5, batch_statistics=True)
    assert_close(teacher, run_three_steps("tent", generate_images(), lr=0))


def test_tica_without_steps_still_drifts():
    assert (
        run_three_steps("tica", generate_images(), lr=0) - run_three_steps("source", generate_images())
    ).abs().max() > 0.1


@pytest.mark.parametrize("method", ["eta", "eata", "sar"])
def test_with_no_pixel_selected_the_momentum_is_unchanged(method):
    session = create_session(method, lr=0.01)
    session.adapt(generate_images(), 1)
    adapter = session.adapter

    def flatten_state():
        moments = [value for entry in adapter.optimizer.state.values() for value in entry.values()]
        assert moments
        return flatten_tensors([*moments, *adapter.model.parameters()])

    before = flatten_state()
    adapter.model.network.register_forward_hook(lambda module, inputs, logits: logits * 1e-3)
    session.adapt(generate_images(), 2)
    assert torch.equal(flatten_state(), before)


def test_eta_filters_redundant_pixels_from_its_second_step():
    adapter = create_session("eta", redundancy=0.5).adapter
    assert len(adapter.loss(torch.tensor([5.0, 6.0, 0.0]).view(1, 1, 1, 3))) == 2
    assert len(adapter.loss(torch.tensor([5.0, 6.0, -5.0]).view(1, 1, 1, 3))) == 1


@pytest.mark.parametrize("method", ["tica", "tent"])
def test_a_tiny_step_changes_weights_under_bf16(method):
    session = create_session(method, lr=5e-7)
    model = session.source.model
    model.precision, dtypes, before = "bf16", [], flatten_tensors(model.parameters())
    model.encoder[0][0].register_forward_hook(lambda module, inputs, maps: dtypes.append(maps.dtype))
    session.adapt(generate_images(), 1)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert set(dtypes) == {torch.bfloat16}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert (flatten_tensors(model.parameters()) != before).sum() > 0.95 * trained


def test_sar_resets_when_its_average_falls_under_the_bound():
    session = create_session("sar", lr=0.1, reset_below=0.05)
    adapter, source = session.adapter, flatten_tensors(session.source.model.parameters())
    session.adapt(generate_images(), 1)
    adapter.average_loss = 0.06
    adapter.reset_if_collapsed(0.0)
    assert adapter.average_loss == pytest.approx(0.054)
    assert not torch.equal(flatten_tensors(adapter.model.parameters()), source)
    adapter.reset_if_collapsed(0.0)
    assert torch.equal(flatten_tensors(adapter.model.parameters()), source)
    assert adapter.average_loss is None and not adapter.optimizer.state
    assert "was reset to the source" in get_notes(adapter)[0]


def test_cotta_restores_its_fraction_of_the_weights():
    session = create_session("cotta", lr=0.01, restore=0.3)
    source = flatten_tensors(session.source.model.parameters())
    session.adapt(generate_images(), 1)
    assert (flatten_tensors(session.source.model.parameters()) == source).double().mean() == pytest.approx(
        0.3, abs=0.06
    )


def test_intent_scores_a_map_of_one_class_by_that_class():
    logits = torch.full((1, 4, 4), -torch.tensor(3.0).log().item())
    assert compute_balanced_entropy(logits).item() == pytest.approx(0.25 * 1.386294 + 0.75 * 0.287682)


def test_vptta_continues_from_an_images_own_prompt():
    session, images = create_session("vptta", memory=2), generate_images(3)
    for step in range(3):
        session.adapt(images, step)
    assert [prompt.position for prompt in session.adapter.prompts.values()] == [1, 2, 3]
    single = create_session("vptta")
    for step in range(3):
        single.adapt(images[:1], step)
    assert single.adapter.gain.abs().max().item() == pytest.approx(0.03, rel=0.05)


def test_eata_without_source_images_is_not_applicable():
    session = create_session("eata")
    with pytest.raises(NotApplicable, match="source images"):
        start_session(session.source, session.method, session.options, 0, [], 32)


def test_eata_reads_no_more_source_images_than_it_uses():
    stream = iter(generate_images(5).split(1))
    create_session("eata", source_images=2).prepare(stream)
    assert len(list(stream)) == 3


@pytest.mark.parametrize("method", ["bn", "intent", "vptta"])
def test_a_method_of_statistics_refuses_a_model_without_batch_norm(method):
    with pytest.raises(NotApplicable, match="BatchNorm"):
        create_session(method, norm=lambda channels: nn.GroupNorm(2, channels))


@pytest.mark.parametrize("method", ["tent", "eta", "eata", "sar", "grata"])
def test_a_method_of_norm_layers_refuses_a_model_without_any(method):
    with pytest.raises(NotApplicable, match="parameters"):
        create_session(method, norm=nn.Identity)


def test_subclass_of_tent_without_the_optimizer_option_uses_adam():
    images = generate_images(2)
    assert torch.equal(run_three_steps(TentWithOwnOptions, images), run_three_steps("tent", images))
