"""Random faults for a fleet under load. Standard library alone.

A fault is a generator that yields what it is waiting for, so that several go on at once.
"""

from __future__ import annotations

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cluster import PATIENCE
from fleet import ROLES, Fleet, Member

FAULTS = ("kill", "freeze", "pause", "terminate", "drain", "add")
# The first member of each pool meets only these, so that its memory can be watched to the end.
HARMLESS = ("pause", "drain")
SMALLEST_POOL, LARGEST_POOL = 2, 4

Steps = Iterator[str]


@dataclass
class Fault:
    kind: str
    member: Member
    steps: Steps
    started: float


def until(condition: Callable[[], object], what: str) -> Steps:
    while not condition():
        yield what


def delay(seconds: float) -> Steps:
    end = time.monotonic() + seconds
    return until(lambda: time.monotonic() >= end, "a delay")


class Chaos:
    """Deals faults from a shuffled deck of every kind for each pool, and leaves each pool one
    member that is ready and untouched."""

    def __init__(
        self, fleet: Fleet, seed: int, kinds: Sequence[str], heartbeat: float, interval: float
    ) -> None:
        self.fleet = fleet
        self.elders = [fleet.pool(role)[0] for role in ROLES]
        self.done: Counter[str] = Counter()
        self.history: list[str] = []
        self.active: list[Fault] = []
        self.rounds = 0  # decks that have been dealt to their end
        self._rng = random.Random(seed)
        self._cards = [(kind, role) for kind in kinds for role in ROLES]
        self._deck: list[tuple[str, str]] = []
        self._heartbeat = heartbeat
        self._interval = interval
        self._due = time.monotonic() + interval

    def deal(self) -> None:
        """Starts a fault, if one is due and can be played, and replaces lost members."""
        for role in ROLES:
            if len(self.fleet.pool(role)) < SMALLEST_POOL:
                self._start("add", self.fleet.add_member(role))
        if time.monotonic() < self._due:
            return
        self._deck = self._deck or self._rng.sample(self._cards, len(self._cards))
        card = next((card for card in self._deck if self._play(*card)), None)
        if card:
            self._deck.remove(card)
            self.rounds += not self._deck
            self._due = time.monotonic() + self._interval * self._rng.uniform(0.5, 1.5)

    def advance(self) -> None:
        """Moves every fault on, and fails if one is stuck or a process has ended by itself."""
        for fault in list(self.active):
            waits_for = next(fault.steps, None)
            if waits_for is None:
                self.active.remove(fault)
                self.done[fault.kind] += 1
                self._note(f"{fault.kind} {fault.member.id} is over")
            assert time.monotonic() < fault.started + PATIENCE, (
                f"{fault.kind} {fault.member.id}: gave up waiting for {waits_for}"
            )
        for node in [*self.fleet.routers, *self._untouched()]:
            assert node.popen.poll() is None, f"{node.id} ended by itself:\n{node.log[-2000:]}"

    def _untouched(self) -> list[Member]:
        touched = [fault.member for fault in self.active]
        return [member for member in self.fleet.members if member not in touched]

    def _play(self, kind: str, role: str) -> bool:
        if kind == "add" and len(self.fleet.pool(role)) < LARGEST_POOL:
            self._start(kind, self.fleet.add_member(role))
            return True
        free = [m for m in self._untouched() if m.role == role]
        victims = [m for m in free if kind in HARMLESS or m not in self.elders]
        if sum(self.fleet.is_in_state(member, "ready") for member in free) < 2:
            return False
        # A full pool makes room instead.
        self._start("terminate" if kind == "add" else kind, self._rng.choice(victims))
        return True

    def _start(self, kind: str, member: Member) -> None:
        self._note(f"{kind} {member.id}")
        self.active.append(Fault(kind, member, getattr(self, f"_{kind}")(member), time.monotonic()))

    def _note(self, text: str) -> None:
        self.history.append(f"{time.strftime('%H:%M:%S')} {text}")

    def _becomes(self, member: Member, state: str) -> Steps:
        return until(lambda: self.fleet.is_in_state(member, state), f"it to be {state}")

    def _ends(self, member: Member, number: int, status: int) -> Steps:
        member.popen.send_signal(number)
        yield from until(lambda: member.popen.poll() is not None, "its exit")
        ended = self.fleet.remove(member)
        assert ended == status, f"{member.id} ended with {ended} after signal {number}"

    def _add(self, member: Member) -> Steps:
        yield from self._becomes(member, "ready")

    def _kill(self, member: Member) -> Steps:
        """It is held for a moment first: an encoder seldom has tiles of so small a model."""
        member.popen.send_signal(signal.SIGSTOP)
        for _ in delay(self._heartbeat / 2):
            if self.fleet.has_work(member):
                break
            yield "work to reach it"
        yield from self._ends(member, signal.SIGKILL, -signal.SIGKILL)

    def _terminate(self, member: Member) -> Steps:
        yield from self._ends(member, signal.SIGTERM, 0)

    def _freeze(self, member: Member) -> Steps:
        """Past the heartbeat timeout. It wakes with work that has moved on, and must join again."""
        member.popen.send_signal(signal.SIGSTOP)
        yield from self._becomes(member, "gone")
        if {"--tp", "--tensor-parallel-size"} & set(member.flags):
            # Its other ranks give up on it, which ends the group.
            yield from until(lambda: " ERROR " in member.log, "another rank to notice")
            yield from self._ends(member, signal.SIGCONT, 1)
        else:
            member.popen.send_signal(signal.SIGCONT)
            yield from self._becomes(member, "ready")

    def _pause(self, member: Member) -> Steps:
        member.popen.send_signal(signal.SIGSTOP)
        yield from delay(self._heartbeat * self._rng.uniform(0.05, 0.4))
        member.popen.send_signal(signal.SIGCONT)

    def _drain(self, member: Member) -> Steps:
        """Out of the pool through one router, and back through any."""
        for route, state in (("drain", "drained"), ("resume", "ready")):
            self._rng.choice(self.fleet.routers).call(f"/v1/cluster/{route}", {"id": member.id})
            yield from self._becomes(member, state)
