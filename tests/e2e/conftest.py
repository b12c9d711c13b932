"""Shares clusters between a module's tests, and shows their logs beside a failure."""

import contextlib
from collections.abc import Callable, Generator, Iterator

import pytest

from cluster import Cluster, Process


@pytest.fixture(scope="module")
def serve() -> Iterator[Callable[..., Cluster]]:
    """serve(model, flags...) starts a cluster, or returns the one that this module already has."""
    clusters: dict[tuple[str, ...], Cluster] = {}
    with contextlib.ExitStack() as stack:

        def start(*args: object) -> Cluster:
            key = tuple(map(str, args))
            if key not in clusters:
                clusters[key] = stack.enter_context(Cluster(*args))
            return clusters[key]

        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for process in Process.running:
            tail = "\n".join(process.log.splitlines()[-60:])
            report.sections.append((f"end of the log of {process.name} {process.pid}", tail))
    return report
