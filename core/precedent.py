"""What won in an earlier study that was much like this one."""

from .record import Config, Record


class Precedent(Record):
    study: str
    config: Config
    """This study's baseline, with the earlier winner's values for the knobs that this study searches."""
