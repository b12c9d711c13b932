"""The manifests: against Kubernetes' schemas, against each other, and their commands for real."""

import contextlib
import re

import kubernetes_validate
import pytest
import yaml

from cluster import FIXTURES, ROOT, Process, run, wait_until
from deployment import flag_of, flags_of, free_ports, gives, local

FOLDER = ROOT / "deploy" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = {
    (item["kind"], item["metadata"]["name"]): item
    for name in KUSTOMIZATION["resources"]
    for item in yaml.safe_load_all((FOLDER / name).read_text())
}
ROLES = ["router", "encoder", "worker"]


def pod(role):
    return OBJECTS["Job" if role == "pull" else "Deployment", f"tessera-{role}"]["spec"]["template"]


def container(role):
    (only,) = pod(role)["spec"]["containers"]
    return only


def flags(role):
    return dict(argument.split("=", 1) for argument in container(role).get("args", []))


def ports(role):
    return {port["name"]: port["containerPort"] for port in container(role)["ports"]}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_its_schema(version):
    for item in OBJECTS.values():
        kubernetes_validate.validate(item, version, strict=True)
    misspelt = OBJECTS["Service", "tessera"] | {"spec": {"clusterIp": "None"}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


@pytest.mark.parametrize("role", [*ROLES, "pull"])
def test_every_flag_and_variable_is_known(role):
    names = [variable["name"] for variable in container(role)["env"]]
    names += OBJECTS["ConfigMap", "tessera"]["data"]
    used = set(flags(role)) | {flag_of(name) for name in names if name.startswith("TESSERA_")}
    assert used <= flags_of(*container(role)["command"])


def test_the_image_is_this_release():
    version = run("tessera", "--version").stdout.split()[1]
    assert [image["newTag"] for image in KUSTOMIZATION["images"]] == [version]
    variables = re.findall(r"TESSERA_\w+", (ROOT / "deploy" / "Containerfile").read_text())
    assert set(map(flag_of, variables)) <= flags_of("tessera", "serve")


@pytest.mark.parametrize("role", ["encoder", "worker"])
def test_members_find_routers_that_are_not_ready_yet(role):
    name, port = flags(role)["--router"].removeprefix("tcp://").split(":")
    service = OBJECTS["Service", name]["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert service["selector"] == pod("router")["metadata"]["labels"]
    assert flags("router")["--router"] == f"tcp://0.0.0.0:{port}"


@pytest.mark.parametrize("role", ROLES)
def test_a_pod_has_time_to_finish(role):
    waits = ("--shutdown-delay", "--shutdown-timeout", "--drain-timeout")
    needed = sum(float(flags(role).get(flag, 0)) for flag in waits)
    assert 0 < needed < pod(role)["spec"]["terminationGracePeriodSeconds"]


def test_the_commands_form_a_cluster_and_pass_their_probes():
    http, join, *admin = free_ports(4)
    here = {"router": {"http": http}, "encoder": {"admin": admin[0]}, "worker": {"admin": admin[1]}}

    def start(role):
        """Only the model, the device, the addresses and the delay differ from a pod's."""
        ((name, port),) = here[role].items()
        port_flag, host_flag = (
            ("--port", "--host") if name == "http" else ("--admin-port", "--admin-host")
        )
        assert (flags(role)[port_flag], flags(role)[host_flag]) == (
            f"{ports(role)[name]}",
            "0.0.0.0",
        )
        changed = {port_flag: port, host_flag: "127.0.0.1", "--router": f"tcp://127.0.0.1:{join}"}
        changed |= {"--shutdown-delay": 0} if role == "router" else {"--device": "cpu"}
        env = {variable["name"]: f"{variable['name']}-value" for variable in container(role)["env"]}
        env |= {"TESSERA_MODEL": FIXTURES / "tiny-command-a", "TESSERA_MEMBER_ID": role}
        arguments = [f"{flag}={value}" for flag, value in (flags(role) | changed).items()]
        return Process(*container(role)["command"], *arguments, env=env)

    def await_probe(role, kind, status):
        get = container(role)[f"{kind}Probe"]["httpGet"]
        wait_until(gives(local(here[role][get["port"]]), get["path"], status), f"{role}'s {kind}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(start("router"))
        await_probe("router", "liveness", 200)
        await_probe("router", "readiness", 503)
        for role in ("encoder", "worker"):
            stack.enter_context(start(role))
        for role in ROLES:
            await_probe(role, "liveness", 200)
            await_probe(role, "readiness", 200)
        client = local(http, "TESSERA_API_KEY-value")
        assert {member["id"] for member in client.members()} == {"encoder", "worker"}
