"""A driver's line to the allocator."""

import secrets
import threading
import time
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ..core.devices import Grant, Node
from ..core.errors import FleettuneError
from .allocator import Survey, find_allocator
from .claims import Answer, Claim, Report, Snapshot

_WAITING_BEAT_S = 0.1
_IDLE_BEAT_S = 1
_CALL_S = 10
_PATIENCE_S = 180
"""A first start may have to install our code on the head."""


class AllocatorClient:
    """Restates this driver's claims from a thread, which is also its heartbeat. Thread-safe."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._actor = find_allocator(survey)
        self._id = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._claims: dict[str, Claim] = {}
        self._answers: dict[str, Answer] = {}
        self._reports: list[Report] = []
        self._wake = threading.Event()
        self._syncing = threading.Lock()
        self._closed = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._beat, daemon=True, name="fleettune-allocator")
        self._thread.start()

    def add(self, claim: Claim) -> None:
        with self._changed:
            self._claims[claim.ticket] = claim
        self._wake.set()

    def remove(self, ticket: str, *reports: Report) -> bool:
        """Withdraws a claim or gives its grant back. False if that has been done already."""
        with self._changed:
            self._reports += reports
            self._answers.pop(ticket, None)
            found = self._claims.pop(ticket, None) is not None
        self._wake.set()
        return found

    def report(self, *reports: Report) -> None:
        with self._changed:
            self._reports += reports
        self._wake.set()

    def answer(self, ticket: str, timeout_s: float) -> Answer | None:
        """The next answer to a claim, if one comes in time."""
        with self._changed:
            self._changed.wait_for(lambda: ticket in self._answers, timeout_s)
            if self._failure:
                raise self._failure
            return self._answers.pop(ticket, None)

    def nodes(self) -> tuple[list[Node], dict[str, str]]:
        while (found := self._call("nodes")) is None:
            time.sleep(_WAITING_BEAT_S)
        return found[0], found[1]

    def snapshot(self) -> Snapshot:
        self._sync()
        snapshot: Snapshot = self._call("snapshot")
        return snapshot

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(_CALL_S)
        ray.wait([self._actor.sync.remote(self._id, [], self._reports)], timeout=2)

    def _call(self, method: str, *args: object) -> Any:
        deadline = time.monotonic() + _PATIENCE_S
        while not self._closed:
            try:
                return ray.get(getattr(self._actor, method).remote(*args), timeout=_CALL_S)
            except (RayActorError, TimeoutError) as error:
                if isinstance(error, RayActorError) and error.actor_init_failed:
                    cause = str(error).strip().splitlines()[-1]
                    raise FleettuneError(f"The allocator cannot start on Ray's head node: {cause}") from None
                if time.monotonic() > deadline:
                    message = f"The cluster's allocator does not answer: {error}\nCheck Ray's head node."
                    raise FleettuneError(message) from None
                time.sleep(_WAITING_BEAT_S)
                self._actor = find_allocator(self._survey)
            except RayError as error:
                raise FleettuneError(f"The cluster's allocator failed: {error}") from None
        raise FleettuneError("The connection to the cluster has been closed.")

    def _sync(self) -> None:
        # One at a time, since an older statement that arrived later would undo a newer one.
        with self._syncing:
            with self._changed:
                claims, reports, self._reports = list(self._claims.values()), self._reports, []
            answers: dict[str, Answer] = self._call("sync", self._id, claims, reports)
            with self._changed:
                for ticket, answer in answers.items():
                    if (claim := self._claims.get(ticket)) and not claim.grant:
                        self._answers[ticket] = answer
                        if isinstance(answer, Grant):
                            self._claims[ticket] = claim.replace(grant=answer)
                self._changed.notify_all()

    def _beat(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._sync()
                self._failure = None
            except Exception as error:  # for the threads that wait
                self._failure = error
            with self._changed:
                waiting = any(not claim.grant for claim in self._claims.values())
            self._wake.wait(_WAITING_BEAT_S if waiting else _IDLE_BEAT_S)
