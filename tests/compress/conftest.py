import pytest

from ndspark.ml.graph.running import timing


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    """Time every model for the fewest rounds."""
    time_sessions = timing.time_sessions
    monkeypatch.setattr(
        timing, "time_sessions", lambda sessions, feeds, _: time_sessions(sessions, feeds, 0)
    )
