import pytest

from gradwire.example_gradients import measuring


@pytest.fixture(params=["from gradients", "from factors"])
def method(request, monkeypatch):
    """Force each method of measuring wherever it is possible, whatever it costs."""
    monkeypatch.setattr(measuring, "_PER_ENTRY", 1e12 if "factors" in request.param else -1e12)
    monkeypatch.setattr(measuring, "_CHUNK_ON_CPU", 600)
