"""`descend` with a mask equals `descend` on the selected losses."""

import pytest
import torch
from literal import flatten_tensors
from tiny import DEVICES, create_session, generate_images
from torch.testing import assert_close

from tta_bench import Adapter, entropy, norm_parameters
from tta_bench.methods.eta import Eta

OPTIMIZERS = {
    "adam": lambda adapter, parameters: adapter.adam(parameters, 0.01, weight_decay=0.1),
    "sgd": lambda adapter, parameters: adapter.sgd(parameters, 0.1, momentum=0.9),
    "sgd with dampening": lambda adapter, parameters: adapter.sgd(parameters, 0.1, momentum=0.9, dampening=0.5),
    "not fused": lambda adapter, parameters: torch.optim.RMSprop(parameters, 0.01, momentum=0.9),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_mask_equals_indexing_and_an_empty_mask_takes_no_step(optimizer, device):
    results = []
    for uses_mask in (True, False):
        adapter = create_session(Adapter, device).adapter
        adapter.optimizer = OPTIMIZERS[optimizer](adapter, norm_parameters(adapter.model))
        source = flatten_tensors(adapter.model.parameters())
        for bound in (-1, 0.3, -1, 0.5):  # -1 selects no pixel, also in the first step
            losses = entropy(adapter.model(generate_images().to(device)))
            adapter.descend(losses, losses < bound) if uses_mask else adapter.descend(losses[losses < bound])
        results.append(flatten_tensors(adapter.model.parameters()) - source)
    assert results[1].abs().max() > 1e-3
    assert_close(*results, atol=1e-5, rtol=1e-3)


def test_subclass_that_overrides_loss_receives_the_selected_losses():
    class Doubled(Eta):
        def loss(self, logits):
            self.selected_losses = super().loss(logits)
            return 2 * self.selected_losses

    adapter = create_session(Doubled).adapter
    adapter.adapt(generate_images())
    assert adapter.selected_losses.dim() == 1 and 0 < len(adapter.selected_losses) < 32 * 32
