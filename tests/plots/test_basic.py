import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxgp import InputError, plots


@pytest.fixture
def ax():
    return Figure().subplots()


def test_band_sorts_its_inputs_and_spans_the_deviations(ax):
    assert plots.band([2, 0, 1], [[20], [0], [10]], [1, 2, 3], deviations=3, ax=ax) is ax
    assert ax.lines[0].get_ydata().tolist() == [0, 10, 20]
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == (-6, 23)


def test_mismatched_shapes_are_named(ax):
    with pytest.raises(InputError, match=r"'mean': \(3, 2\)"):
        plots.band(np.ones(3), np.ones((3, 2)), np.ones(3), ax=ax)


def test_curves_differ_in_more_than_colour(ax):
    plots.curve([0, 1], [0, 1], [0.1, 0.1], ax=ax)
    plots.calibration([0, 1], [1, 0], ax=ax)
    first, second = (container.lines[0] for container in ax.containers)
    assert first.get_marker() != second.get_marker()
    assert first.get_linestyle() != second.get_linestyle()


def test_draws_parity_and_matrix(ax):
    assert len(plots.draws([0, 1], np.ones((4, 2, 1)), ax=ax).lines) == 4
    bar = plots.parity([1.0], [2.0], [0.5], ax=ax).collections[0].get_segments()[0]
    assert bar.tolist() == [[1, 1], [1, 3]]
    assert plots.matrix([[-1, 3]], signed=True, ax=ax).images[0].get_clim() == (-3, 3)


def test_confusion_counts_and_keeps_labels_as_text(ax):
    plots.confusion([0, 0, 1], [0, 1, 1], [r"$\nope$", "b"], ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 1], [0, 1]]
    ax.figure.draw_without_rendering()  # raises if the first label is read as mathematics


def test_the_style_does_not_leak():
    before = mpl.rcParams["axes.prop_cycle"]
    with plots.style():
        assert mpl.rcParams["axes.prop_cycle"].by_key()["color"] == list(plots.COLORS)
    assert mpl.rcParams["axes.prop_cycle"] == before
