from tests.soak import soak


def test_a_short_soak(tmp_path):
    result = soak(tmp_path, requests=200, concurrency=32, faults=4, seed=0)
    assert result.problems == []
    events = "completed", "kills", "pauses", "failovers", "updates", "outlived an update"
    assert all(result.counts[name] for name in events)
    assert result.counts["policies"] > 2
