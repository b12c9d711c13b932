"""Every router and member is replaced under load, and no request fails."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from cluster import wait_until
from colour_task import random_task
from fleet import ROLES, Fleet
from test_load import COLOUR, check

CLIENTS = 12
# The time that a client has between a good /health and its request.
ROUTER_FLAGS = ("--shutdown-delay", 3)


class Balancer:
    """Sends each request, once, to a router whose /health has just been 200."""

    def __init__(self, fleet):
        self.routers = list(fleet.routers)
        self.answered = Counter()
        self.lock = threading.Lock()
        self.over = threading.Event()

    def pick(self, rng):
        for router in rng.sample(self.routers, len(self.routers)):
            try:
                if router.get("/health").status == 200:
                    return router
            except ConnectionError:
                continue
        raise AssertionError("no router is healthy")

    def client(self, seed):
        rng = random.Random(seed)
        for _ in range(20000):
            task = random_task(rng, 0.5)
            router = self.pick(rng)
            check(router, task, stream=seed % 2)
            with self.lock:
                self.answered[router.id] += 1
            if self.over.is_set():
                return


def test_a_rolling_replacement_fails_no_request():
    with Fleet(COLOUR, 600, ["--kv-cache-memory-bytes", "64MiB"]) as fleet:
        for _ in range(2):
            fleet.add_router(None, *ROUTER_FLAGS)
        fleet.wait_for_state(fleet.add_member(role) for role in ROLES * 2)
        first = {node.pid for node in [*fleet.routers, *fleet.members]}
        balancer = Balancer(fleet)

        def wait_for_answers(router):
            def served():
                for client in clients:
                    assert not client.done(), client.result()
                return balancer.answered[router.id] >= goal

            goal = balancer.answered[router.id] + CLIENTS
            wait_until(served, f"answers from {router.id}")

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(balancer.client, seed) for seed in range(CLIENTS)]
            try:
                # Routers first, so that the old members must find the new ones by themselves.
                for slot, old in enumerate(list(fleet.routers)):
                    wait_for_answers(old)
                    fleet.stop(old)
                    balancer.routers[slot] = fleet.add_router(old.address, *ROUTER_FLAGS)
                    fleet.wait_for_state(fleet.members)
                for old in list(fleet.members):
                    fleet.wait_for_state([fleet.add_member(old.role)])
                    fleet.stop(old)
                for router in fleet.routers:
                    wait_for_answers(router)
            finally:
                balancer.over.set()
            for client in clients:
                client.result()

        assert not first & {node.pid for node in [*fleet.routers, *fleet.members]}
        assert fleet.total("request_errors_total") == fleet.total("members_lost_total") == 0
        wait_until(lambda: not fleet.busy_gauges(), "the gauges to be zero")
