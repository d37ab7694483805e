"""The search for the layers to return to float, on made-up losses that add up."""

import numpy as np
import pytest

from ndspark.compress.plan.within_quality import Experiments, within_quality


def returned(losses, held_out_factor=1.0, rough=None):
    """Return the layers that go back to float, and how many finished models that took."""
    builds = []

    def loss(layers):
        builds.append(layers)
        return losses[list(layers)].sum()

    def confirm(layers):
        return layers, held_out_factor * losses[list(layers)].sum()

    experiments = Experiments(rough or (lambda layers: losses[list(layers)].sum()), loss, confirm)
    kept = within_quality(np.ones(len(losses)), np.ones(len(losses)), experiments)
    return sorted(set(range(len(losses))) - set(kept or ())), len(builds)


@pytest.mark.parametrize("culprits", [[0], [99], [3, 40, 41, 77]])
def test_a_few_harmful_layers_are_found_among_many_in_one_trial(culprits):
    losses = np.full(100, 0.002)
    losses[culprits] = 5
    assert returned(losses) == (culprits, 1)


def test_a_choice_that_other_rows_do_not_confirm_is_made_stricter():
    losses = np.linspace(0.01, 0.2, 20)
    easy, hard = returned(losses)[0], returned(losses, held_out_factor=3)[0]
    assert len(easy) < len(hard) < 20
    assert 3 * np.delete(losses, hard).sum() <= 1


def test_the_result_is_safe_even_if_the_rough_losses_say_nothing():
    losses = np.zeros(40)
    losses[17] = 5
    layers, _ = returned(losses, rough=lambda layers: 0.0)
    assert 17 in layers and len(layers) < 40


def test_no_layer_is_kept_if_each_alone_is_too_much():
    assert returned(np.full(6, 2.0))[0] == list(range(6))
