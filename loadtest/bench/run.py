"""What a row is, and what it may use while it is measured."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bench.figures import Figure
from bench.models import Model, Shelf
from cluster import Cluster, environment, program


@dataclass(frozen=True)
class Server:
    model: Model
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[["Run"], Iterable[Figure]]
    server: Server | None = None  # started once for all of its rows; a row with none has the card
    needs: tuple[str, ...] = ()  # rows whose figures it reads
    models: tuple[Model, ...] = ()  # that it uses besides its server's
    extra: bool = False  # measured only when it is asked for


@dataclass
class Run:
    shelf: Shelf
    scratch: Path
    log: Path
    rehearsal: bool  # tiny shapes on the CPU: the figures mean nothing
    figures: dict[str, list[Figure]] = field(default_factory=dict)
    _stack: ExitStack = field(default_factory=ExitStack)
    _serving: tuple[Server, Cluster] | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def _has_card(self) -> bool:
        return not self.rehearsal and bool(torch.cuda.is_available())

    @property
    def card(self) -> str:
        return str(torch.cuda.get_device_name()) if self._has_card else "no GPU"

    def size(self, full: int) -> int:
        """A count or a length, which a rehearsal cuts down."""
        return min(full, max(2, full // 16)) if self.rehearsal else full

    def value(self, row: str, index: int = 0) -> float:
        """A figure of a row that this one needs."""
        return self.figures[row][index].value

    @property
    def cluster(self) -> Cluster:
        """The row's server."""
        assert self._serving
        return self._serving[1]

    @property
    def folder(self) -> Path:
        """Its model's."""
        assert self._serving
        return self.shelf.folder(self._serving[0].model)

    @contextmanager
    def serve(self, server: Server) -> Iterator[Cluster]:
        folder = self.shelf.folder(server.model)
        # The product's default share, in place of the small one that Cluster gives tests.
        flags = ["--device", self.device, "--gpu-memory-utilization=0.9", *server.model.flags]
        flags += [] if any(folder.glob("*.safetensors")) else ["--load-format", "dummy"]
        torch.cuda.empty_cache()
        with Cluster(folder, *flags, *server.flags) as started:
            try:
                yield started
            finally:
                with self.log.open("a") as file:
                    file.write(started.log)

    def switch_to(self, server: Server | None) -> None:
        if self._serving and self._serving[0] == server:
            return
        self._serving = None
        with suppress(AssertionError):  # an unclean stop prints its log, and is no row's failure
            self._stack.close()
        if server:
            self._serving = server, self._stack.enter_context(self.serve(server))

    def abandon(self, error: BaseException) -> None:
        """Kills the server, which a failed row may have left busy or broken."""
        self._serving = None
        self._stack.__exit__(type(error), error, None)

    def median_ms(self, work: Callable[[], object], runs: int) -> float:
        """Of PyTorch's work on the device, after two runs to warm up."""
        wait = torch.cuda.synchronize if self._has_card else torch.cpu.synchronize
        times = []
        for _ in range(runs + 2):
            wait()
            start = time.perf_counter()
            work()
            wait()
            times.append((time.perf_counter() - start) * 1e3)
        return statistics.median(times[2:])


def tool(name: str, *args: object, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    """Runs a program of the bin folder, which must succeed."""
    command = [str(arg) for arg in (program(name), *args)]
    done = subprocess.run(command, input=given, capture_output=True, env=environment())
    assert done.returncode == 0, f"{name}: {done.stderr.decode(errors='replace')}"
    return done
