"""The life of a cluster: starting, refusing to start, healing and stopping."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from cluster import (
    DEVICE,
    FIXTURES,
    Client,
    Cluster,
    Process,
    data_url,
    device_flags,
    run,
    wait_until,
)
from tensor_files import read_tensors, write_tensors

TEXT = FIXTURES / "tiny-llama"
VISION = FIXTURES / "tiny-command-a"
PROGRAMS = ["tessera", "tessera-router", "tessera-encoder", "tessera-worker", "tessera-loadtest"]
COMMANDS = ["serve", "pull", "probe", "drain", "gpus"]
SHORT = {"prompt": "one two", "max_tokens": 4, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 1000, "stream_options": {"include_usage": True}}


@pytest.fixture
def sockets():
    """A folder for sockets, whose paths must be shorter than pytest's often are."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return None, None
    return state, int(parent)


def is_running(pid):
    return state_and_parent(pid)[0] not in (None, "Z")


def children(process):
    """Each child's command line, by process id."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    own = [pid for pid in pids if state_and_parent(pid)[1] == process.pid]
    return {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in own}


def pid_of(cluster, role):
    return next(pid for pid, argv in children(cluster).items() if argv[0] == f"tessera-{role}")


def answers(client):
    return client.call("/v1/completions", SHORT)["usage"]["completion_tokens"] == 4


def is_healthy(client):
    try:
        return client.get("/health").json().get("status") == "healthy"
    except ConnectionError:
        return False


def paste(cluster, index, **options):
    """Runs one of the commands that `serve` printed, as a newcomer would."""
    command = re.findall(r"^curl .*?\n\n", cluster.log, re.MULTILINE | re.DOTALL)[index]
    done = subprocess.run(["bash", "-c", command], capture_output=True, check=True, **options)
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", [*PROGRAMS, *(f"tessera {command}" for command in COMMANDS)])
def test_help_version_and_unknown_flags(name):
    usage, version, typo = (run(*name.split(), flag) for flag in ("--help", "--version", "--typo"))
    assert usage.returncode == 0 and usage.stdout.startswith(f"Usage: {name}")
    assert version.returncode == 0 and re.fullmatch(rf"{name} \d+\.\d+\.\d+\n", version.stdout)
    assert typo.returncode == 2 and "--typo" in typo.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name a model"),
        (["./nowhere"], "no folder ./nowhere"),
        ([TEXT, "--max-num-seqs", 0], "--max-num-seqs"),
        ([TEXT, "--tp", 0], "--tensor-parallel-size"),
        ([TEXT, "--gpus", 0], "give --worker-gpus"),
        ([TEXT, "--worker-gpus", "0,x"], "--worker-gpus: '0,x' is not a list"),
        ([VISION, "--admin-port", 65535], "--admin-port: 2 members"),
        ([TEXT, "--chat-template", "./nowhere.jinja"], "./nowhere.jinja"),
        ([TEXT, "--print-gpu-bytes"], "--print-gpu-bytes"),
        ([VISION, "--encoders", 0], "needs at least one"),
    ],
)
def test_bad_arguments_are_named(args, cause):
    assert cause in failure(*args)


def failure(*args, env=None):
    """The last line of a `serve` that must not start."""
    done = run("tessera", "serve", "--port", 0, *device_flags(), *args, env=env)
    assert done.returncode in (1, 2) and "is ready" not in done.stdout, done.stderr
    return done.stderr.splitlines()[-1]


def test_the_printed_requests_work(tmp_path):
    Image.effect_noise((900, 700), 60).save(tmp_path / "photo.jpg", quality=95)
    with Cluster(VISION, "--api-key", "secret") as cluster:
        assert "secret" not in cluster.log
        env = os.environ | {"TESSERA_API_KEY": "secret", "no_proxy": "*"}
        cluster.wait_for_log("\nEOF\n")
        for index in range(2):
            tiles = cluster.metrics()["tessera_encoder_tiles_total"]
            assert paste(cluster, index, env=env, cwd=tmp_path)["usage"]["completion_tokens"] > 0
            assert cluster.metrics()["tessera_encoder_tiles_total"] > tiles


def test_a_text_model_gets_no_encoder():
    with Cluster(TEXT) as cluster:
        programs = sorted(argv[0] for argv in children(cluster).values())
        assert programs == ["tessera-router", "tessera-worker"]
        env = os.environ | {"no_proxy": "*"}
        assert paste(cluster, 0, env=env)["usage"]["completion_tokens"] > 0


@pytest.mark.parametrize(
    "model",
    [c.parent for c in sorted(FIXTURES.glob("tiny-*/config.json")) if "vision_" in c.read_text()],
    ids=lambda model: model.name,
)
def test_every_family_can_keep_pictures_small(model):
    photo = io.BytesIO()
    Image.new("L", (2000, 1500)).save(photo, "PNG")
    part = {"type": "image_url", "image_url": {"url": data_url(photo.getvalue())}}
    with Cluster(model, "--small-pictures") as cluster:
        assert "pictures are kept small" in cluster.log
        plan = cluster.call("/tokenize", {"messages": [{"role": "user", "content": [part]}]})
    (image,) = plan["images"]
    assert image["tiles"] == 1
    assert image["resized"]["width"] * image["resized"]["height"] <= 512 * 512


def test_variables_act_as_flags_and_flags_win(tmp_path):
    env = {
        "TESSERA_WORKERS": 2,
        "TESSERA_MAX_MODEL_LEN": 123,
        "TESSERA_SERVED_MODEL_NAME": "from-variable",
        "TESSERA_PORT": "tcp://127.0.0.1:80",  # as Kubernetes sets it
        "TESSERA_URL_FILE": tmp_path / "url",
    }
    with Cluster(TEXT, "--served-model-name", "from-flag", env=env) as cluster:
        assert len(cluster.members("worker")) == 2
        assert cluster.call("/tokenize", {"prompt": "a"})["max_model_len"] == 123
        assert cluster.call("/v1/models")["data"][0]["id"] == "from-flag"
        assert (tmp_path / "url").read_text() == cluster.url + "\n"


def test_every_kind_of_process_is_restarted():
    with Cluster(VISION) as cluster:
        for role in ("encoder", "worker", "router"):
            old = pid_of(cluster, role)
            cluster.kill(old)
            cluster.wait_for_log(rf"{role} \(pid {old}\) was killed by SIGKILL; starting another")
            wait_until(
                lambda old=old: (
                    is_healthy(cluster)
                    and len([m for m in cluster.members() if m["pid"] != old]) == 2
                ),
                f"a new {role}",
            )
            assert answers(cluster)


def test_restarts_back_off_until_the_fault_is_mended(tmp_path):
    model = shutil.copytree(TEXT, tmp_path / "model")
    with Cluster(model) as cluster:
        (model / "model.safetensors").rename(tmp_path / "away")
        cluster.kill(pid_of(cluster, "worker"))
        cluster.wait_for_log("starting another in 0.8 s")
        (tmp_path / "away").rename(model / "model.safetensors")
        assert re.findall(r"another in (\S+) s", cluster.log)[:4] == ["0.1", "0.2", "0.4", "0.8"]
        wait_until(lambda: is_healthy(cluster), "a worker that loads")
        assert answers(cluster)
        Process.stop(cluster)  # the deaths on the way are no failure


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_drains_and_leaves_nothing_behind(sockets, number):
    with Cluster(VISION, env={"TMPDIR": sockets}) as cluster:
        (folder,) = sockets.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        pids, worker = children(cluster), pid_of(cluster, "worker")
        stream = cluster.stream("/v1/completions", LONG)
        next(stream)
        os.kill(worker, signal.SIGSTOP)  # holds the answer back until the signal is seen
        os.killpg(cluster.pid, number)  # to the whole group, as a terminal does
        cluster.wait_for_log("finishing the requests")
        os.kill(worker, signal.SIGCONT)
        assert list(stream)[-1]["usage"]["completion_tokens"] == 1000
        assert cluster.wait() == 0
    assert not any(map(is_running, pids))
    assert not list(sockets.iterdir())


def test_a_second_signal_does_not_wait(sockets):
    with Cluster(VISION, "--shutdown-timeout", 3600, env={"TMPDIR": sockets}) as cluster:
        pids = children(cluster)
        os.kill(pid_of(cluster, "router"), signal.SIGSTOP)
        cluster.popen.terminate()
        cluster.wait_for_log("finishing the requests")
        cluster.popen.terminate()
        assert cluster.wait() == 1
    assert not any(map(is_running, pids))
    assert not list(sockets.iterdir())


def test_a_signal_during_start_up_is_a_clean_stop(sockets):
    args = ["serve", VISION, "--port", 0, *device_flags()]
    with Process("tessera", *args, env={"TMPDIR": sockets}):
        wait_until(lambda: list(sockets.iterdir()), "the socket folder")
    assert not list(sockets.iterdir())


def test_children_die_with_a_killed_serve(sockets):
    with Cluster(VISION, env={"TMPDIR": sockets}) as cluster:
        pids = children(cluster)
        assert len(pids) == 3
        cluster.popen.kill()
        assert cluster.wait() == -signal.SIGKILL
        wait_until(lambda: not any(map(is_running, pids)), "the children to die")


def test_a_port_in_use_ends_serve(sockets):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        last = failure(VISION, "--port", port, env={"TMPDIR": sockets})
    assert "the router could not start" in last and str(port) in last and "in use" in last
    assert not list(sockets.iterdir())


def test_the_programs_run_without_serve(sockets):
    shared = [VISION, "--router", f"ipc://{sockets}/router"]
    url = sockets / "url"
    with (
        Process("tessera-worker", *shared, *device_flags()),
        Process("tessera-encoder", *shared, "--device", DEVICE),
        Process("tessera-router", *shared, "--port", 0, "--url-file", url),
    ):
        wait_until(lambda: url.exists() and url.read_text().endswith("\n"), "the router's URL")
        client = Client(url.read_text().strip())
        wait_until(lambda: is_healthy(client), "both members")
        assert answers(client)


@pytest.mark.parametrize("name", ["tessera-router", "tessera-encoder", "tessera-worker"])
def test_a_program_alone_says_how_to_get_its_model(name, tmp_path):
    done = run(name, "owner/model", env={"HF_HUB_CACHE": tmp_path})
    assert done.returncode == 1 and "tessera pull owner/model" in done.stderr


@pytest.mark.parametrize("fault", ["missing", "surplus", "misshapen"])
@pytest.mark.parametrize(
    ("source", "role", "pattern"),
    [
        (TEXT, "worker", r"layers\.1\.self_attn\.q_proj\.weight"),
        (VISION, "worker", r"language_model.*layers\.1\.self_attn\.k_proj\.weight"),
        (VISION, "encoder", r"vision.*layers\.1\.mlp\.fc1\.weight"),
    ],
    ids=["text", "language model", "tower"],
)
def test_a_bad_tensor_is_named(tmp_path, source, role, pattern, fault):
    model = shutil.copytree(source, tmp_path / "model")
    tensors = read_tensors(model / "model.safetensors")
    name = next(name for name in tensors if re.search(pattern, name))
    values = tensors[name]
    if fault == "missing":
        del tensors[name]
    elif fault == "surplus":
        name = name.replace(".weight", ".lora")
        tensors[name] = values
    else:
        tensors[name] = values.reshape(len(values) // 2, -1)
    write_tensors(model / "model.safetensors", tensors)
    last = failure(model)
    assert f"the {role} could not start" in last and name[name.index("layers.") :] in last


def test_cut_weights_are_named(tmp_path):
    model = shutil.copytree(TEXT, tmp_path / "model")
    weights = model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 100)
    assert "model.safetensors" in failure(model)


@pytest.mark.parametrize(
    ("source", "section", "key", "value"),
    [
        (TEXT, None, "model_type", "mamba"),
        (TEXT, None, "hidden_act", "relu2"),
        (TEXT, None, "quantization_config", {"quant_method": "awq"}),
        (VISION, "vision_config", "hidden_act", "relu2"),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, source, section, key, value):
    model = shutil.copytree(source, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (config[section] if section else config)[key] = value
    (model / "config.json").write_text(json.dumps(config))
    assert key in failure(model)
