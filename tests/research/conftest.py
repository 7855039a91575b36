import urllib.error
import urllib.request

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No test here may reach a network; one that downloads installs its own replies."""

    def refuse(url, timeout):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
