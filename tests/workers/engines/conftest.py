from support.sessions import open_session  # noqa: F401
