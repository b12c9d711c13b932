"""The alerts, the dashboard and the autoscalers' rule, with promtool and a real /metrics page."""

import json
import re
import subprocess

import yaml

from cluster import FIXTURES, ROOT, Cluster

FOLDER = ROOT / "deploy" / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
PANEL_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
(ADAPTER,) = yaml.safe_load((FOLDER / "prometheus-adapter.yml").read_text())["externalRules"]


def promtool(*args):
    done = subprocess.run(["promtool", *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def evaluate(tmp_path, cases):
    """Each case is ({series: values, a minute apart}, query, the values expected at the end)."""
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": s, "values": values} for s, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": samples}],
        }
        for series, query, samples in cases
    ]
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}))
    promtool("test", "rules", path)


def test_promtool_accepts_every_file_and_query(tmp_path):
    promtool("check", "config", FOLDER / "prometheus.yml")
    config = yaml.safe_load((FOLDER / "prometheus-kubernetes.yml").read_text())
    del config["scrape_configs"][0]["kubernetes_sd_configs"]  # Debian's build leaves that out
    (tmp_path / "kubernetes.yml").write_text(json.dumps(config))
    promtool("check", "config", tmp_path / "kubernetes.yml")
    rules = [
        {"record": f"panel{i}", "expr": query.replace("$__rate_interval", "1m")}
        for i, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")


def test_every_series_that_they_name_exists():
    with Cluster(FIXTURES / "tiny-llama") as cluster:
        page = cluster.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    for query in [*PANEL_QUERIES, *(rule["expr"] for rule in RULES), ADAPTER["seriesQuery"]]:
        for name, matchers in re.findall(r"(tessera_\w+)(\{[^}]*\})?", query):
            assert re.search(rf"^{name}[ {{]", page, re.MULTILINE), name
            for label, values in re.findall(r'(\w+)=~?"([^"$]+)"', matchers):
                for value in values.split("|"):
                    assert f'\n{name}{{{label}="{value}"}}' in page


HEALTHY = {
    "up{": "1x30",
    'tessera_members{role="encoder"': "2x30",
    'tessera_members{role="worker"': "2x30",
    'tessera_members_lost_total{role="worker"': "0x20 1x9",
    "tessera_members_refused_total{": "0x30",
    "tessera_request_success_total{": "0+1000x30",
    'tessera_request_errors_total{cause="invalid"': "0+500x30",
    'tessera_request_errors_total{cause="unavailable"': "0+1x30",
    'tessera_request_errors_total{cause="overloaded"': "0+1x30",
    "tessera_num_preemptions_total{": "0+4x30",  # over the limit only if routers were summed
    **{
        f'tessera_{stage}_queue_time_seconds_bucket{{le="{bound}"': "0+100x30"
        for stage in ("tile", "request")
        for bound in ("0.5", "10", "+Inf")
    },
}
# The alert, and what must change for it on both routers or, in a list, on one.
FAULTS = {
    "TesseraRouterDown": [{"up{": "1x20 0x9"}],
    "TesseraNoRouter TesseraRouterDown": {"up{": "1x20 0x9"},
    "TesseraNoWorker": {'tessera_members{role="worker"': "2x20 0x9"},
    "TesseraNoEncoder": {'tessera_members{role="encoder"': "2x20 0x9"},
    "": {'tessera_members{role="encoder"': "0x30"},  # a text-only model
    "TesseraRoutersDisagree": [{'tessera_members{role="worker"': "2x20 0x9"}],
    "TesseraMembersDying": {'tessera_members_lost_total{role="worker"': "0x20 1+1x9"},
    "TesseraMemberRefused": [{"tessera_members_refused_total{": "0x20 1x9"}],
    "TesseraRequestsFailing": {'tessera_request_errors_total{cause="unavailable"': "0+20x30"},
    "TesseraOverloaded": {'tessera_request_errors_total{cause="overloaded"': "0+20x30"},
    "TesseraEncodersBehind": {'tessera_tile_queue_time_seconds_bucket{le="0.5"': "0+50x30"},
    "TesseraWorkersBehind": {'tessera_request_queue_time_seconds_bucket{le="0.5"': "0+50x30"},
    "TesseraKvCacheFull": {"tessera_num_preemptions_total{": "0+60x30"},
}


def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    assert set(" ".join(FAULTS).split()) == {rule["alert"] for rule in RULES}
    cases = []
    for alerts, fault in FAULTS.items():
        changes = [fault[0], {}] if isinstance(fault, list) else [fault, fault]
        series = {
            f'{start},job="tessera",instance="{router}"}}'.replace("{,", "{"): values
            for router, change in enumerate(changes)
            for start, values in (HEALTHY | change).items()
        }
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts.split()]
        cases.append((series, 'max by (alertname) (ALERTS{alertstate="firing"})', firing))
    evaluate(tmp_path, cases)


def test_each_autoscaler_sees_its_own_queue_summed_over_routers(tmp_path):
    cases = []
    for role, queue in [("encoder", "tile_queue_depth"), ("worker", "worker_queue_depth")]:
        objects = yaml.safe_load_all((ROOT / f"deploy/kubernetes/{role}.yaml").read_text())
        (scaler,) = [item["spec"] for item in objects if item["kind"] == "HorizontalPodAutoscaler"]
        (name,) = [metric["external"]["metric"]["name"] for metric in scaler["metrics"]]
        assert (scaler["scaleTargetRef"]["name"], name) == (f"tessera-{role}", f"tessera_{queue}")
        series = {
            f'{name}{{namespace="{namespace}",instance="{depth}"}}': f"{depth}x30"
            for namespace, depth in [("ours", 3), ("ours", 4), ("other", 100)]
        }
        query = ADAPTER["metricsQuery"].replace("<<.Series>>", name)
        query = query.replace("<<.LabelMatchers>>", 'namespace="ours"')
        cases.append((series, query, [{"labels": "{}", "value": 7}]))
        cases.append((series, f"count({ADAPTER['seriesQuery']})", [{"labels": "{}", "value": 3}]))
    evaluate(tmp_path, cases)
