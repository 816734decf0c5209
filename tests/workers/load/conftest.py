from support.socket_server import serve  # noqa: F401
