from support.scripted_server import serve  # noqa: F401
