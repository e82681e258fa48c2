import pytest

from servers import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves an empty folder."""
    monkeypatch.setenv("HOME", str(tmp_path))  # which has none of the user's credentials
    with serving(tmp_path / "served") as server:
        server.folder.mkdir()
        yield server
