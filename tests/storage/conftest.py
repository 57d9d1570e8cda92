import pytest
from s3_server import ServedBucket, moto_server

from mindtrain.storage import connection


@pytest.fixture(scope="session")
def moto_port():
    with moto_server() as port:
        yield port


@pytest.fixture
def bucket(moto_port, monkeypatch, tmp_path):
    bucket = ServedBucket(moto_port)
    for name, value in (bucket.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.005)
    yield bucket
    bucket.go_away()
