import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from halluscope.red_flags.thresholds import fit_activation_thresholds, interpolate_thresholds
from halluscope.sae.encoding import Activations

FLAGS = pd.DataFrame({"effect": np.linspace(2, 0.5, 40)})


def sample_activations(rng, lengths, density=0.03):
    shape = lengths.sum(), len(FLAGS)
    values = (rng.random(shape) < np.reshape(density, (-1, 1))) * (1 + rng.exponential(size=shape))
    return Activations(sparse.csr_array(values), np.zeros(shape[0], int), lengths, FLAGS)


@pytest.mark.parametrize("training_length", [5, 100])
@pytest.mark.parametrize("length", [3, 40, 700])
def test_a_truthful_answer_of_any_length_shows_under_one_flag(training_length, length):
    rng = np.random.default_rng(0)
    training = sample_activations(rng, np.full(400, training_length))
    thresholds = interpolate_thresholds(
        fit_activation_thresholds(training, np.ones(400, bool), FLAGS), length
    )
    peaks = sample_activations(rng, np.full(150, length)).pooled.toarray()
    assert 0.1 < (peaks > thresholds).sum(1).mean() < 1
    assert (peaks > 0).sum(1).mean() > 3  # control: many flags are active


def test_short_answers_with_denser_activations_have_their_own_thresholds():
    rng, lengths = np.random.default_rng(0), np.tile([4, 200], 300)
    training = sample_activations(rng, lengths, np.repeat(np.where(lengths == 4, 0.3, 0.01), lengths))
    thresholds = interpolate_thresholds(fit_activation_thresholds(training, np.ones(600, bool), FLAGS), 4)
    assert (sample_activations(rng, np.full(300, 4), 0.3).pooled.toarray() > thresholds).sum(1).mean() < 1
