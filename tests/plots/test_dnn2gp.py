import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxgp
from jaxgp import plots
from jaxgp.analysis import Sweep


@pytest.fixture
def ax():
    return Figure().subplots()


def test_sweeps_are_averaged_and_the_best_value_is_marked(ax):
    values, errors = np.array([10.0, 1.0, 0.1]), np.ones(3)
    runs = [Sweep("width", values, -np.array(e), errors, None) for e in ([1, 2, 9], [7, 2, 1])]
    assert plots.evidence_sweep(runs, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0.1, 5], [1, 2], [10, 4]])
    assert ax.lines[-1].get_xdata()[0] == 1
    assert [line.get_label() for line in ax.figure.axes[1].lines] == ["train error"]
    with pytest.raises(jaxgp.InputError, match="same values"):
        plots.evidence_sweep([runs[0], runs[1]._replace(values=2 * values)], ax=ax)


def test_a_surface_follows_the_order_of_meshgrid(ax):
    across, up = np.meshgrid([0, 1, 2], [10, 20])
    plots.surface([0, 1, 2], [10, 20], (across + up).ravel(), data=(np.eye(2), [0, 1]), ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_array(), across + up)
    assert len(ax.collections) == 3
    with pytest.raises(jaxgp.InputError, match="grid"):
        plots.surface([0, 1], [10, 20], across, ax=ax)


def test_a_kernel_is_sorted_by_class_along_both_axes(ax):
    labels = np.array([2, 0, 2, 0])
    plots.by_class(np.equal.outer(labels, labels) * 1.0, labels, names="abc", square=True, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), np.kron(np.eye(2), np.ones((2, 2))))
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "c"]
    with pytest.raises(jaxgp.InputError, match="4 labels"):
        plots.by_class(np.ones((4, 2)), labels, square=True, ax=ax)


def test_uncertainties_are_summed_over_outputs_and_zero_stays_visible(ax):
    plots.uncertainty_parts([[1.0, 2.0], [0.0, 0.0]], [[3.0, 4.0], [1.0, 1.0]], ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[7, 3], [2, 1e-8]])
