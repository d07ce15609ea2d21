import pytest


@pytest.fixture(params=["local", "simulate"])
def target(request, monkeypatch):
    """Makes each target the default in turn. A new target joins the contract here."""
    monkeypatch.setenv("REMOTETUNE_TARGET", request.param)
    return request.param
