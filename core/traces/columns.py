"""The fields of a request, and the names that trace files give them."""

import re
from collections.abc import Iterable

from ..errors import InputError, nearest_name

_NAMES = {
    "timestamp": "timestamp arrival_time arrived_at arrival start_time request_time created_at created time "
    "ts datetime",
    "input_tokens": "input_length context_tokens request_tokens input_tokens prompt_tokens input_len "
    "prompt_length prompt_len num_prefill_tokens input_toks isl",
    "output_tokens": "output_length generated_tokens response_tokens output_tokens completion_tokens "
    "output_len num_decode_tokens output_toks osl",
    "max_tokens": "max_completion_tokens max_tokens max_new_tokens max_output_tokens",
    "hash_ids": "hash_ids block_hashes",
    "session_id": "session_id conversation_id session thread_id",
    "request_id": "chat_id request_id",
    "parent_id": "parent_chat_id parent_id parent_request_id",
    "messages": "messages conversations conversation",
    "prompt": "prompt text_input input",
    "response": "response completion output",
    "tools": "tools",
}
TEXT_FIELDS = ("messages", "prompt", "response", "tools")
_UNITS = {"s": "s sec secs seconds", "ms": "ms millis", "us": "us micros", "ns": "ns nanos"}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


_UNIT_OF = {
    _plain(name) + suffix: unit
    for name in _NAMES["timestamp"].split()
    for unit, suffixes in _UNITS.items()
    for suffix in suffixes.split()
}
_FIELD_OF = {_plain(name): field for field, names in _NAMES.items() for name in [*names.split(), field]}
_FIELD_OF |= dict.fromkeys(_UNIT_OF, "timestamp")
_PREFERENCE = {name: place for place, name in enumerate(_FIELD_OF)}


def _leaf(name: str) -> str:
    return _plain(name.rpartition(".")[2])


def unit_in_name(column: str) -> str | None:
    """`ms` for a column such as `timestamp_ms` or `Time (ms)`."""
    return _UNIT_OF.get(_leaf(column))


def is_mooncake_name(input_column: str) -> bool:
    return _leaf(input_column) == "inputlength"


class Columns:
    """Finds fields among a file's columns, whatever their case and punctuation. Dots lead into objects."""

    def __init__(self, mapping: dict[str, str]) -> None:
        self.mapping: dict[str, str] = {}
        for name, column in mapping.items():
            if _plain(name) not in _FIELD_OF:
                raise InputError(f"columns: '{name}' is not a field. {nearest_name(name, _NAMES)}")
            self.mapping[_FIELD_OF[_plain(name)]] = column
        self._mapped = {_plain(column): field for field, column in self.mapping.items()}

    def field_of(self, column: str) -> str | None:
        if _plain(column) in self._mapped:
            return self._mapped[_plain(column)]
        field = _FIELD_OF.get(_leaf(column))
        return None if field in self.mapping else field

    def choose(self, columns: Iterable[str], source: str) -> dict[str, str]:
        """The column for each field that the file has."""
        columns = list(columns)
        chosen: dict[str, str] = {}
        for column in sorted(columns, key=lambda name: (_PREFERENCE.get(_leaf(name), 0), name.count("."))):
            if field := self.field_of(column):
                if column == chosen.get(field):
                    raise InputError(f"{source}: two columns are called '{column}'. Rename one.")
                chosen.setdefault(field, column)
        # In a file with no header, what looks like a name may be a prompt.
        names = [name for name in columns if re.fullmatch(r"\S{1,40}( \S{1,20}){0,2}", name) and chosen]
        for field, column in self.mapping.items():
            if field not in chosen:
                raise InputError(f"{source}: no column '{column}' for {field}. {nearest_name(column, names)}")
        if not chosen.keys() & {"input_tokens", "prompt", "messages"}:
            found = names or [name for name in columns if re.fullmatch(r"[A-Za-z_][\w.]{0,40}", name)]
            raise InputError(
                f"{source}: found no prompts or prompt lengths among the columns ({', '.join(found[:20])}). "
                "Name them in `columns`, or as in --column input_tokens=NAME."
            )
        return chosen
