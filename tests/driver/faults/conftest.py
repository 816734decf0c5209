import pytest

from support.redis_server import RedisServer


@pytest.fixture
def redis(tmp_path):
    """Its socket is for hosts in other network namespaces."""
    settings = ("--appendonly", "yes", "--appendfsync", "always", "--unixsocket", "socket")
    with RedisServer(tmp_path / "redis", *settings) as server:
        yield server
