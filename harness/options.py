"""The candidates that the validator lets through. Whatever ranks them chooses from these."""

from dataclasses import dataclass

from ..core.record import Config
from .candidates import Candidate, candidates
from .history import History
from .validator import Move, Rejection, Validator


@dataclass(frozen=True)
class Options:
    validator: Validator
    open: list[Candidate]
    """In the rules' own order."""
    refused: list[Rejection]
    """By hard rules."""
    in_order: bool
    """False where the rules of order had to give way."""

    def check(self, config: Config) -> Move | Rejection:
        """Holds another proposer's config to the rules that these met."""
        move = self.validator.check(config)
        if isinstance(move, Move) and self.in_order:
            return self.validator.out_of_order(move) or move
        return move


def options(history: History) -> Options:
    validator = Validator(history)
    allowed: dict[str, tuple[Candidate, Move]] = {}
    refused = []
    for candidate in candidates(history):
        signature = history.space.signature(candidate.config)
        if signature not in allowed:
            move = validator.check(candidate.config, candidate.parent)
            if isinstance(move, Move):
                allowed[signature] = candidate, move
            else:
                refused.append(move)
    in_order = [candidate for candidate, move in allowed.values() if not validator.out_of_order(move)]
    return Options(
        validator, in_order or [candidate for candidate, _ in allowed.values()], refused, bool(in_order)
    )
