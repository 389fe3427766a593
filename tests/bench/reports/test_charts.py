import numpy as np
import pytest

from paddle_trainers.bench.reports import charts


def test_thinning_keeps_a_spike_and_the_true_rate():
    seconds = np.tile([1.0, 3.0], 2800)
    rates = 100 / seconds
    rates[1000] = 900
    thinned = charts.thin(charts.Series("", 0, np.arange(5600.0), rates, seconds))
    assert (np.median(thinned.means), thinned.highs.max()) == (pytest.approx(200 / 4), 900)


@pytest.mark.parametrize("seed", range(30))
def test_every_point_lies_in_the_plot_in_order_of_value(seed):
    random = np.random.default_rng(seed)
    values = random.choice([-1, 0, 1, 1]) * 10.0 ** random.integers(-12, 30)
    values *= random.lognormal(0, random.choice([0, 1e-9, 0.01, 9]), random.integers(1, 50))
    chart = charts.line_chart("", [charts.Series("", 0, np.arange(len(values)) + 1.0, values)])
    heights = np.array([float(point.split(",")[1]) for point in chart.lines[0].points.split()])
    assert ((heights >= charts.PLOT_AREA.top) & (heights <= charts.PLOT_AREA.bottom)).all()
    assert (np.diff(heights[np.argsort(values)]) <= 0).all()
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 8
