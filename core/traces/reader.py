"""From a file to a trace, with a note for each thing assumed and each row dropped."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from .blocks import path_ids
from .columns import Columns
from .files import read_table
from .hash_ids import read_hash_ids, read_sessions
from .numbers import read_token_counts
from .ragged import Floats, Ints, offsets_of
from .spec import WorkloadSpec
from .synthetic import arrivals_s
from .table import Table
from .times import read_times
from .trace import Trace

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

_TEXT_BLOCK_TOKENS = 16
_DEFAULT_RATE = 1.0
_TURN_GAP_S = 20


def read_trace(path: Path, spec: WorkloadSpec, model: str | None) -> tuple[Trace, list[str]]:
    table = read_table(path, Columns(spec.columns))
    notes: list[str] = []
    timed = "timestamp" in table.cells
    replies = None
    if tokenizer := _tokenizer(table, spec, model, notes):
        from .text_logs import measure

        block_tokens = spec.block_tokens or _TEXT_BLOCK_TOKENS
        whole_conversations = not (
            timed or table.columns.keys() & {"output_tokens", "max_tokens", "response"}
        )
        text = measure(table, tokenizer, block_tokens, every_turn=whole_conversations)
        rows, prompts, ids, id_counts = text.rows, text.prompt_tokens, text.ids, text.id_counts
        replies = text.reply_tokens if text.reply_tokens.any() else None
        notes += text.notes
    else:
        rows, prompts = np.arange(len(table)), _counts(table, "input_tokens")
        ids, id_counts, block_tokens, id_notes = read_hash_ids(table, prompts, spec.block_tokens)
        notes += id_notes
    outputs = _outputs(table, spec, rows, replies, notes)
    usable = _usable(table, rows, prompts, outputs, notes)
    if timed:
        at_s, time_notes = read_times(table, spec, block_tokens)
        at_s = at_s[rows]
        notes += time_notes + _time_cautions(at_s, spec)
    else:
        rate = spec.request_rate or _DEFAULT_RATE
        at_s = np.zeros(len(rows))
        at_s[usable] = _generated_arrivals(rows[usable], rate)
        notes.append(
            f"Found no times, so arrivals are generated: Poisson at {rate:g} requests/s. "
            "Set request_rate, or name the timestamp column in `columns`."
        )
    offsets = offsets_of(id_counts)
    trace = Trace(
        at_s, prompts, outputs, read_sessions(table)[rows], path_ids(ids, offsets), offsets, block_tokens
    )
    return trace.take(usable[np.argsort(at_s[usable], kind="stable")]), notes


def _tokenizer(table: Table, spec: WorkloadSpec, model: str | None, notes: list[str]) -> "Tokenizer | None":
    """None where the file's own counts are to be used."""
    if not table.texts.keys() & {"prompt", "messages"}:
        return None
    counted = "input_tokens" in table.cells
    for field, length in (("prompt", "input_tokens"), ("response", "output_tokens")):
        texts = table.texts.get(field, [])[:100]
        if length not in table.cells and texts and all(str(text).strip().isdecimal() for text in texts):
            raise table.error(
                0, field, f"holds numbers. If they are lengths, map {length} to it in `columns`."
            )
    if counted and "hash_ids" in table.cells and not spec.tokenizer:
        return None
    from .tokenizer import Tokenizer  # Slow to import, and most traces hold no text.

    try:
        if name := spec.tokenizer or model:
            return Tokenizer(name)
        raise InputError(f"{table.source} holds text, which needs a tokenizer. Give --model or --tokenizer.")
    except InputError as error:
        if spec.tokenizer or not counted:
            raise
        notes.append(f"Lengths are the file's own, and shared prefixes are unknown. {error}")
        return None


def _counts(table: Table, field: str) -> Ints:
    counts = read_token_counts(table, field)
    # A server's log has no usage for a request that failed.
    if not table.texts:
        table.refuse(np.isnan(counts), field, "is missing. Mend or remove the row.")
    return np.nan_to_num(counts).astype(np.int64)


def _outputs(table: Table, spec: WorkloadSpec, rows: Ints, replies: Ints | None, notes: list[str]) -> Ints:
    if "output_tokens" in table.cells:
        return _counts(table, "output_tokens")[rows]
    if spec.output_tokens and not (replies is not None and replies.all()):
        return np.full(len(rows), spec.output_tokens)
    if replies is not None:
        return replies
    if "max_tokens" in table.cells:
        notes.append(f"Output lengths are {table.columns['max_tokens']}, which real replies may not reach.")
        return _counts(table, "max_tokens")[rows]
    raise InputError(
        f"{table.source}: found no output lengths. Name their column in `columns`, as in "
        "--column output_tokens=NAME, or set output_tokens."
    )


def _usable(table: Table, rows: Ints, prompts: Ints, outputs: Ints, notes: list[str]) -> Ints:
    no_prompt = "an empty prompt" + (", or one that the chat template refuses" * ("messages" in table.texts))
    reasons = {"failed requests, with no output": outputs == 0, no_prompt: (prompts == 0) & (outputs > 0)}
    drops = [
        f"Dropped {dropped.sum():,} of {len(rows):,} rows for {reason} "
        f"(first at {table.where(rows[dropped][0])})."
        for reason, dropped in reasons.items()
        if dropped.any()
    ]
    usable = np.flatnonzero((prompts > 0) & (outputs > 0))
    if not len(usable):
        raise InputError(f"{table.source}: no request is left. {' '.join(drops)}")
    notes += drops
    return usable


def _time_cautions(at_s: Floats, spec: WorkloadSpec) -> list[str]:
    notes = ["The file has times, so request_rate is not used."] if spec.request_rate else []
    gaps_s = np.diff(np.sort(at_s))
    if np.count_nonzero(gaps_s) * 2 < len(gaps_s) and gaps_s.any():
        step_s = np.median(gaps_s[gaps_s > 0])
        notes.append(f"Times move in steps of about {step_s:.3g} s, so requests are replayed in bunches.")
    return notes


def _generated_arrivals(rows: Ints, rate: float) -> Floats:
    """The turns of a conversation stay in order, with other conversations between them."""
    openers = np.searchsorted(rows, rows)
    turns = np.arange(len(rows)) - openers
    places = np.argsort(np.argsort(openers + turns * max(1, _TURN_GAP_S * rate), kind="stable"))
    return arrivals_s(len(rows), len(rows) / rate, 1, np.random.default_rng(0))[places]
