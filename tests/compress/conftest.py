import functools

import pytest

from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.stages import analyse
from ndspark.compress.techniques.applying import Fitter
from ndspark.ml.graph.running import timing


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    """Time every model for the fewest rounds."""
    time_sessions = timing.time_sessions
    monkeypatch.setattr(
        timing, "time_sessions", lambda sessions, feeds, _: time_sessions(sessions, feeds, 0)
    )


@pytest.fixture
def spoil(monkeypatch):
    """Give a function after which quantising certain layers also changes their weights.

    The noise model cannot foresee that. The int8 baseline, which would stand in, is left out.
    """

    def no_baseline(*_):
        return analyse.Int8Baseline(None, None, "it is left out.")

    def spoil(change, *weights):
        finish = Fitter.finish

        def faulty(fitter, network, picks):
            picked = {pick.site.layers[0].weight for pick in picks}
            spoilt = picked & set(weights) & set(network.constants)
            changed = {name: change(network.array(name)) for name in spoilt}
            network = apply_edits(network, functools.partial(set_constants, changed))
            return finish(fitter, network, picks)

        monkeypatch.setattr(Fitter, "finish", faulty)
        monkeypatch.setattr(analyse, "make_int8_baseline", no_baseline)

    return spoil
