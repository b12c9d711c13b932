"""How `tessera serve` lays out its pools and lets others join, and `tessera drain`."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import DEVICE, FIXTURES, Cluster, Process, device_flags, run, wait_until
from deployment import free_ports, gives, local

TEXT = FIXTURES / "tiny-llama"
VISION = FIXTURES / "tiny-command-a"
SHORT = {"prompt": "one two", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    """cards(n) is an environment in which `serve` finds n GPUs, while members run on the CPU."""
    if Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists():
        pytest.skip("members would try the real driver")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return lambda count: {"LD_LIBRARY_PATH": folder, "STAND_IN_GPUS": count}


def given(cluster, flag):
    """The flag's value on each member's command line."""
    return {
        member["id"]: argument.partition("=")[2]
        for member in cluster.members()
        for argument in Path(f"/proc/{member['pid']}/cmdline").read_text().split("\0")
        if argument.startswith(f"{flag}=")
    }


def test_gpus_are_listed(cards):
    assert run("tessera", "gpus", env=cards(2)).stdout == (
        f"0\t{80 << 30}\tCard 0\n1\t{80 << 30}\tCard 1\n"
    )
    none = run("tessera", "gpus", env=cards(0))
    assert (none.returncode, none.stdout) == (0, "") and "CUDA error 100" in none.stderr


def test_one_card_is_divided_among_the_members(cards):
    encoder_bytes = int(run("tessera-encoder", VISION, "--print-gpu-bytes").stdout)
    assert encoder_bytes > 0
    flags = ["--device", "auto", "--encoders", 4, "--workers", 2, "--gpu-memory-utilization", 0.2]
    with Cluster(VISION, *flags, env=cards(1)) as cluster:
        assert list(given(cluster, "--gpus").values()) == ["0"] * 6
        assert list(given(cluster, "--gpu-memory-utilization").values()) == ["0.1"] * 2
        assert (
            list(given(cluster, "--gpu-memory-reserved").values()) == [f"{2 * encoder_bytes}"] * 2
        )


def test_ranks_get_cards_of_their_own_and_the_encoder_the_spare_one(cards):
    with Cluster(VISION, "--device", "auto", "--tp", 2, env=cards(3)) as cluster:
        assert given(cluster, "--gpus") == {"worker-0": "0,1", "encoder-0": "2"}
        assert given(cluster, "--gpu-memory-reserved") == {"worker-0": "0"}
        assert "worker-0: 72.0 GiB of each of GPUs 0,1" in cluster.log


def test_lists_set_the_cards_and_the_counts(cards):
    flags = ["--device", "auto", "--worker-gpus", "3,1", "--encoder-gpus", "1,1"]
    with Cluster(VISION, *flags, env=cards(4)) as cluster:
        expected = {"worker-0": "3", "worker-1": "1", "encoder-0": "1", "encoder-1": "1"}
        assert given(cluster, "--gpus") == expected


@pytest.mark.parametrize(
    ("count", "flags", "cause"),
    [
        (1, ["--tp", 2], "2 ranks need as many GPUs"),
        (0, ["--worker-gpus", 0], "there is no GPU 0"),
        (2, ["--workers", 2, "--worker-gpus", 0], "which makes 2, not 1"),
    ],
)
def test_what_cannot_be_placed_is_refused(cards, count, flags, cause):
    done = run("tessera", "serve", TEXT, "--port", 0, *flags, env=cards(count))
    assert done.returncode == 1 and cause in done.stderr


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_real_driver_lists_what_is_visible():
    assert int(run("tessera", "gpus").stdout.split("\t")[1]) > 1 << 30
    assert run("tessera", "gpus", env={"CUDA_VISIBLE_DEVICES": ""}).stdout == ""


def test_each_member_gets_an_admin_port():
    ports = free_ports(3)
    with Cluster(VISION, "--workers", 2, "--admin-port", ports[0]) as cluster:
        expected = dict(zip(["encoder-0", "worker-0", "worker-1"], map(str, ports), strict=True))
        assert given(cluster, "--admin-port") == expected
        for port in ports:
            wait_until(gives(local(port), "/health", 200), "a member's own page")


def test_a_member_from_elsewhere_joins_over_tcp():
    joining = ["--router", f"tcp://127.0.0.1:{free_ports(1)[0]}"]
    env = {"TESSERA_JOIN_SECRET": "a secret of this test alone"}
    with (
        Cluster(TEXT, *joining, env=env) as cluster,
        Process("tessera-worker", TEXT, *joining, "--member-id", "far", *device_flags(), env=env),
    ):
        wait_until(lambda: len(cluster.members()) == 2, "the other worker")
        assert run("tessera", "drain", "worker-0", "--url", cluster.url).returncode == 0
        assert [member["id"] for member in cluster.members()] == ["far"]
        assert cluster.call("/v1/completions", SHORT)["usage"]["completion_tokens"] == 4


def test_drain_waits_for_the_work_and_can_be_undone():
    with Cluster(TEXT, "--api-key", "key") as cluster:

        def drain(*args):
            return run(
                "tessera", "drain", *args, "--url", cluster.url, env={"TESSERA_API_KEY": "key"}
            )

        def state():
            (member,) = cluster.call("/v1/cluster")["members"]
            return member["state"], member["running"], member["pid"]

        pid = state()[2]
        long = SHORT | {"max_tokens": 1000, "stream_options": {"include_usage": True}}
        stream = cluster.stream("/v1/completions", long)
        next(stream)
        with ThreadPoolExecutor(1) as reader:
            events = reader.submit(list, stream)
            assert drain("worker-0").stdout == "worker-0 is drained\n"
            assert state() == ("drained", 0, pid)
        assert events.result()[-1]["usage"]["completion_tokens"] == 1000
        assert cluster.post("/v1/completions", SHORT).status == 503

        assert drain("worker-0", "--undo").stdout == "worker-0 is ready\n"
        assert cluster.call("/v1/completions", SHORT)["usage"]["completion_tokens"] == 4

        for args, cause in [(["nobody"], "404"), (["worker-0", "--api-key", "wrong"], "401")]:
            refused = drain(*args)
            assert refused.returncode == 1 and cause in refused.stderr
        assert state() == ("ready", 0, pid)
