"""What the chart renders, and what it refuses."""

import base64
import json
import re
import subprocess

import pytest
import yaml

import rescind
from rescind_controlplane.transports.nats import permissions
from tests.deploy.chart import CHART, PAYMENTS, POOLS, PRODUCTION, ROOT, SHOP, container, helm, pods, render
from tests.support.programs import program


@pytest.fixture(scope="module")
def default():
    return render(POOLS)


@pytest.fixture(scope="module")
def production():
    return render(POOLS | {"workers": {"shop": SHOP | {"autoscaling": {"enabled": True}}}}, *PRODUCTION)


def variables(objects, component):
    return {each["name"]: each.get("value") for each in container(objects, component)["env"]}


@pytest.mark.parametrize("flags", [(), PRODUCTION], ids=["default", "production"])
def test_it_passes_lint(flags):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, *flags, values=POOLS)


def test_the_charts_version_is_the_packages():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert version == rescind.__version__


def test_each_pod_gets_the_credentials_that_it_needs_and_no_others(default):
    keys = {
        component: set(re.findall(r'"key": "([\w-]+)"', json.dumps(pod)))
        for component, pod in pods(default.values()).items()
    }
    secret = default["Secret", "rescind-credentials"]["data"]
    plane = {"redis-password", "controlplane-nats-password", "root-token", "previous-root-token"}
    assert keys == {
        "gate": plane,
        "reconciler": plane,
        "redis": {"redis-password"},
        "nats": {key for key in secret if key.endswith("-nats-password")},
        "provision": {key for key in secret if key.endswith("-token")} | {"root-nats-password"},
    } | {own: {f"{own}-token", f"{own}-nats-password"} for own in ("worker-shop", "gateway-payments", "test")}

    rest = json.dumps([each for (kind, _), each in default.items() if kind != "Secret"])
    assert not [value for value in secret.values() if base64.b64decode(value).decode() in rest]
    for component, pod in pods(default.values()).items():
        assert pod["spec"]["automountServiceAccountToken"] is False
        own = container(default, component)
        assert "$(" not in json.dumps([own["command"], own.get("args")])


def test_nats_users_have_the_permissions_that_the_command_prints():
    objects = render({"workers": {"shop": SHOP | {"tenant": "acme é"}}})
    config = objects["ConfigMap", "rescind-nats"]["data"]["server.conf"]
    users = {user: json.loads(block) for user, block in re.findall(r'user: "(.*)"\n.*\n.*?: (.*)', config)}
    tenants = {"root": "default", "app": "default", "test": "rescind-test", "worker-shop": "acme é"}
    assert users == {"controlplane": permissions.CONTROL_PLANE} | {
        user: permissions.of_client(user, [tenant]) for user, tenant in tenants.items()
    }


def test_only_the_control_plane_may_reach_redis(default, production):
    [rule] = default["NetworkPolicy", "rescind-redis"]["spec"]["ingress"]
    assert [
        component
        for component, pod in sorted(pods(default.values()).items())
        for peer in rule["from"]
        if peer["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ] == ["gate", "reconciler"]

    for pool in ("worker-shop", "gateway-payments"):
        policy = production["NetworkPolicy", f"rescind-{pool}"]["spec"]
        [rule] = policy["egress"]
        spans = [range(each["port"], each["endPort"] + 1) for each in rule["ports"] if "port" in each]
        assert "Egress" in policy["policyTypes"]
        assert set(range(1, 65536)).difference(*spans) == {6379, 26379}


def test_a_pools_values_override_the_defaults_and_set_its_grace_period(default):
    own = {"stopWindowSeconds": 100, "effectTimeoutSeconds": 200, "replicas": 0, "grants": [{"effect": "*"}]}
    objects = render({"workers": {"shop": SHOP | own | {"class": "till"}}})
    assert objects["Deployment", "rescind-worker-shop"]["spec"]["replicas"] == 0
    assert "--stop-window 100" in " ".join(container(objects, "worker-shop")["args"])
    graces = [
        pods(found.values())[component]["spec"]["terminationGracePeriodSeconds"]
        for found, component in (
            (objects, "worker-shop"),
            (default, "worker-shop"),
            (default, "gateway-payments"),
        )
    ]
    assert graces == [320, 60, 50]
    [tokens] = [
        each["data"]["tokens.yaml"] for each in objects.values() if "tokens.yaml" in each.get("data", {})
    ]
    assert yaml.safe_load(tokens)[-1] == {
        "grace": 320,
        "env": "TOKEN_WORKER_SHOP",
        "actor": "worker-shop",
        "role": "worker",
        "tenant": "default",
        "grants": [{}],
        "class": "till",
    }


def test_a_chats_backend_gets_a_token_that_may_start_turns_and_no_pod():
    backends = {"chat": {"grants": [{"effect": "refund"}], "observeOnly": True}, "gone": None}
    objects = render({"backends": backends, "workers": {"shop": SHOP | {"turns": True}}})
    [tokens] = [it["data"]["tokens.yaml"] for it in objects.values() if "tokens.yaml" in it.get("data", {})]
    chat, shop = (entry for entry in yaml.safe_load(tokens) if entry.get("turns"))
    assert (shop["actor"], "observe_only" in shop) == ("worker-shop", False)
    assert chat == {
        "env": "TOKEN_BACKEND_CHAT",
        "actor": "backend-chat",
        "role": "worker",
        "tenant": "default",
        "grants": [{"effect": "refund"}],
        "turns": True,
        "observe_only": True,
    }
    [secret] = [it["data"] for (kind, _), it in objects.items() if kind == "Secret"]
    assert {"backend-chat-token", "backend-chat-nats-password"} <= set(secret)
    assert "backend-chat" not in pods(objects.values())


def test_production_runs_no_server_and_renders_the_same_each_time(production):
    assert not {"StatefulSet", "Secret"} & {kind for kind, _ in production}
    assert render(POOLS, *PRODUCTION) == render(POOLS, *PRODUCTION)
    sentinels = ",".join(f"sentinel-{n}.redis.example:26379" for n in range(3))
    ca = "ssl_ca_certs=/etc/rescind/redis-ca/ca.crt"
    assert variables(production, "gate")["RESCIND_REDIS_URL"] == (
        f"rediss+sentinel://:$(RESCIND_REDIS_PASSWORD)@{sentinels}/rescind"
        f"?sentinel_password=$(RESCIND_SENTINEL_PASSWORD)&{ca}"
    )
    external = {"mode": "cluster", "sentinelName": "", "addresses": ["a:1", "b:2"], "username": "me"}
    cluster = render({"redis": {"external": external | {"confirmations": 1}}}, *PRODUCTION)
    assert (
        variables(cluster, "gate")["RESCIND_REDIS_URL"]
        == f"rediss+cluster://me:$(RESCIND_REDIS_PASSWORD)@a:1,b:2?{ca}"
    )
    assert "--replicas 1" in " ".join(container(cluster, "reconciler")["args"])


def test_notifications_link_to_the_console_and_reach_no_private_network_by_default(default, production):
    def options(objects, role):
        words = container(objects, role)["args"]
        return [words[n + 1] for n, word in enumerate(words) if word in ("--public-url", "--webhook-allow")]

    host = production["Ingress", "rescind-gate"]["spec"]["rules"][0]["host"]
    chosen = ["https://ops.example/rescind", "10.1.0.0/16", "fd00::/8"]
    own = render({"publicUrl": chosen[0], "webhooks": {"allow": chosen[1:]}})
    for role in ("gate", "reconciler"):
        assert options(default, role) == ["http://localhost:8080"]
        assert options(production, role) == [f"https://{host}"]
        assert options(own, role) == chosen


def test_monitoring_and_autoscaling_fit_together(production):
    alerts, scaling = production["PrometheusRule", "rescind"]["spec"]["groups"]
    assert [alerts] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    dashboard = production["ConfigMap", "rescind-dashboard"]["data"]["rescind.json"]
    assert dashboard == (CHART / "files/dashboard.json").read_text()
    [metric] = production["HorizontalPodAutoscaler", "rescind-worker-shop"]["spec"]["metrics"]
    assert metric["external"]["metric"]["name"] == scaling["rules"][0]["record"]
    for scaled in ("gate", "worker-shop"):
        assert "replicas" not in production["Deployment", f"rescind-{scaled}"]["spec"]
    manual = (ROOT / "docs/deployment/operate.md").read_text()
    assert [rule["alert"] for rule in alerts["rules"] if f"`{rule['alert']}`" not in manual] == []


def test_a_pool_is_scaled_by_its_queue_once_and_its_running_tasks_in_all(production, tmp_path):
    (tmp_path / "rules.yaml").write_text(json.dumps(production["PrometheusRule", "rescind"]["spec"]))
    labels = 'namespace="default", deployment="rescind-worker-shop"'
    series = [
        {"series": f'rescind_worker_tasks_{name}{{{labels}, pod="{pod}"}}', "values": f"{value}x3"}
        for name, pod, value in (
            ("queued", 1, 500),
            ("queued", 2, 490),
            ("running", 1, 30),
            ("running", 2, 4),
        )
    ]
    wanted = [{"labels": f"rescind_pool_tasks{{{labels}}}", "value": 534}]
    query = {"expr": "rescind_pool_tasks", "eval_time": "2m", "exp_samples": wanted}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [query]}
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [case]}))
    command = [program("promtool", "prometheus", debian=True), "test", "rules", "test.yaml"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_what_the_mcp_proxy_passes_on_to_a_server_holds_no_credential(default, production):
    """It withholds the variables that begin with RESCIND_."""
    for objects in (default, production):
        for component in ("worker-shop", "gateway-payments"):
            assert [name for name in variables(objects, component) if not name.startswith("RESCIND_")] == []


def test_a_certificates_secret_gives_a_pod_nothing_else():
    objects = render(pool(natsCertSecret="shop"), *PRODUCTION)
    volumes = pods(objects.values())["worker-shop"]["spec"]["volumes"]
    keys = [item["key"] for each in volumes if "secret" in each for item in each["secret"]["items"]]
    assert keys == ["ca.crt", "tls.crt", "tls.key"]


def test_the_job_and_the_test_go_where_gates_may_but_do_not_avoid_them():
    affinity = {"nodeAffinity": {"a": "b"}, "podAntiAffinity": {"c": "d"}}
    found = pods(render({"gate": {"affinity": affinity}}).values())
    assert found["gate"]["spec"]["affinity"] == affinity
    for component in ("provision", "test"):
        assert found[component]["spec"]["affinity"] == {"nodeAffinity": {"a": "b"}}


def test_redis_answers_its_probe_on_ipv4_loopback_in_an_ipv6_cluster():
    config = render({"listenAddress": "[::]"})["ConfigMap", "rescind-redis"]["data"]["server.conf"]
    assert config.splitlines()[0] == "bind :: 127.0.0.1"


def test_a_server_whose_pod_never_got_ready_can_be_rolled_back(default):
    for server in ("redis", "nats"):
        assert default["StatefulSet", f"rescind-{server}"]["spec"]["podManagementPolicy"] == "Parallel"


@pytest.mark.parametrize("release", ["2027", "1.rescind", "9" * 53])
def test_a_services_name_begins_with_a_letter_whatever_the_releases_does(release):
    names = [name for kind, name in render({}, release=release) if kind == "Service"]
    assert [bool(re.fullmatch("[a-z][a-z0-9-]{,62}", name)) for name in names] == [True] * 3


def test_the_shared_variables_can_be_removed():
    assert "RESCIND_LOG_FORMAT" not in variables(render(POOLS | {"env": None}), "worker-shop")


def test_the_longest_names_still_fit():
    objects = render({"gateways": {"g" * 20: PAYMENTS}}, release="r" * 53)
    assert max(len(name) for _, name in objects) <= 63


def external(server, **settings):
    return {
        "credentials": {"existingSecret": "mine"},
        server: {"external": {"addresses": ["a:1"]} | settings},
    }


def pool(**settings):
    return {"workers": {"shop": SHOP | settings}}


def claim(name):
    return {"name": "a", "persistentVolumeClaim": {"claimName": name}}


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"image": {"repository": ""}}, "No image is published"),
        ({"nats": {"external": {"addresses": ["a:1"]}}}, "set credentials.existingSecret"),
        (external("redis", tls=False), "can be overheard"),
        (external("nats", tls=False), "can be overheard"),
        (external("redis", mode="sentinel"), "that mode needs it"),
        (external("redis", addresses=["a:1", "b:1"]), "has one address"),
        (external("redis", addresses=[], mode="cluster"), "but no addresses"),
        (external("redis", addresses=[], caSecret="ca"), "does nothing without"),
        (external("redis", mode="cluster", confirmations=0), "can lose an acknowledged cancel"),
        (external("redis", addresses=["redis://:secret@a:1"]), "addresses"),
        ({"journal": {"megabytes": 4000}}, "NATS would refuse the journal"),
        ({"redis": {"maxmemoryMi": 4096}}, "a full disk"),
        ({"ingress": {"enabled": True, "host": "a"}}, "exposes every token"),
        ({"service": {"type": "LoadBalancer"}}, "exposes every token"),
        ({"reconciler": {"retention": {"after": "30d"}}}, "either an archiveClaim or discard"),
        ({"reconciler": {"replicas": 0}}, "replicas"),
        ({"monitoring": {"serviceMonitor": True}}, "keep Prometheus out"),
        ({"gate": {"extraArgs": ["--trust-redis"]}}, "get round the chart's checks"),
        ({"gate": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"podSecurityContext": {"runAsUser": 0}}, "runAsUser"),
        ({"gateways": {"payments": PAYMENTS | {"grants": SHOP["grants"]}}}, "none of them can be remote"),
        ({"workers": {"shop": {"image": "shop:1"}}}, "target"),
        (pool(envFrom=[{"secretRef": {"name": "rescind-credentials"}}]), "holds the root token"),
        (
            pool(volumes=[{"name": "a", "secret": {"secretName": "rescind-credentials"}}]),
            "holds the root token",
        ),
        (pool(env=[{"name": "RESCIND_REDIS_URL", "value": "a"}]), "the chart's to give or withhold"),
        (pool(autoscaling={"enabled": True}), "needs monitoring.serviceMonitor"),
        (pool(grants=[{"efect": "pay"}]), "efect"),
        ({"backends": {"chat": {"grants": [{"efect": "pay"}]}}}, "efect"),
        ({"gateways": {"payments": PAYMENTS | {"turns": True}}}, "a gateway cannot start turns"),
        (pool(drainSeconds=1), "drainSeconds"),
        ({"poolDefaults": {"effectTimeoutSeconds": None}}, "effectTimeoutSeconds"),
        ({"podSecurityContext": None}, "podSecurityContext"),
        ({"podSecurityContext": {"seccompProfile": {"type": "Unconfined"}}}, "seccompProfile"),
        ({"partitions": None}, "partitions"),
        ({"listenAddress": "127.0.0.1"}, "listenAddress"),
        ({"service": {"type": "NodePort"}, "gate": {"tlsSecret": "a"}}, "name an ipBlock"),
        ({"reconciler": {"extraArgs": ["--archive=/tmp"]}}, "get round the chart's checks"),
        ({"gate": {"extraArgs": ["--journal-megabytes", "9000"]}}, "get round the chart's checks"),
        (pool(extraArgs=["--concurrency=1"]), "get round the chart's checks"),
        (external("nats") | pool(natsCertSecret="mine"), "holds the root token"),
        (external("nats", certSecret="plane") | pool(natsCertSecret="plane"), "the private key in plane"),
        (
            external("redis", certSecret="plane") | pool(envFrom=[{"secretRef": {"name": "plane"}}]),
            "the private key in plane",
        ),
        (pool(volumes=[claim("data-rescind-redis-0")]), "the claim data-rescind-redis-0"),
        (pool(volumes=[claim("data-rescind-nats-0")]), "the claim data-rescind-nats-0"),
        (pool(volumes=[{"name": "a", "hostPath": {"path": "/"}}]), "does not allow a hostPath volume"),
        (pool(egress=[{"ports": [{"port": 443}]}]), "egress does nothing without restrictEgress"),
        (external("redis") | pool(egress=[{}]), "opens Redis's port"),
        (
            external("redis") | pool(egress=[{"ports": [{"port": 6000, "endPort": 7000}]}]),
            "opens Redis's port 6379",
        ),
        (
            external("redis") | pool(restrictEgress=True, egress=[{"to": [{"ipBlock": {"cidr": "::/0"}}]}]),
            "opens Redis's port",
        ),
        (external("redis") | external("nats") | pool(), "Redis and NATS share the port 1"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_unsafe_values_are_refused_with_the_reason(values, reason):
    assert reason in helm("template", "rescind", CHART, values=values, fails=True)


def test_a_hazard_can_be_accepted_by_name():
    values = external("redis", tls=False, mode="cluster", confirmations=0)
    objects = render(values | {"accept": {"plainText": True, "unconfirmedWrites": True}})
    assert "--replicas 0" in " ".join(container(objects, "gate")["args"])


def test_a_pool_may_reach_a_redis_of_its_own_and_other_ports_anywhere():
    egress = [
        {"to": [{"ipBlock": {"cidr": "192.0.2.7/32"}}], "ports": [{"port": 6379}]},
        {"ports": [{"port": 443}, {"port": "https"}, {"protocol": "UDP"}]},
    ]
    objects = render(pool(restrictEgress=True, egress=egress, volumes=[claim("own")]), *PRODUCTION)
    assert objects["NetworkPolicy", "rescind-worker-shop"]["spec"]["egress"][-2:] == egress


def test_the_job_ends_a_removed_pools_token_once_its_pods_have_had_time_to_stop():
    objects = render(POOLS, "--namespace", "shop")
    found = pods(objects.values())
    assert "--set=shop/rescind" in found["provision"]["spec"]["containers"][0]["args"]
    [config] = (each for (kind, name), each in objects.items() if kind == "ConfigMap" and "provision" in name)
    graces = {entry["actor"]: entry.get("grace") for entry in yaml.safe_load(config["data"]["tokens.yaml"])}
    assert graces == {"app": None, "test": None} | {
        pool: found[pool]["spec"]["terminationGracePeriodSeconds"]
        for pool in ("worker-shop", "gateway-payments")
    }


def test_with_credentials_files_each_pod_gets_its_own_and_no_password():
    objects = render(POOLS | {"nats": {"external": {"auth": "creds"}}}, *PRODUCTION)
    users = {"gate": "controlplane", "reconciler": "controlplane", "provision": "root"}
    for component, pod in pods(objects.values()).items():
        user = users.get(component, component)
        [volume] = [each["secret"] for each in pod["spec"]["volumes"] if each["name"] == "nats-user"]
        assert volume["items"] == [{"key": f"{user}-nats-creds", "path": "user.creds"}]
        env = str(container(objects, component)["env"])
        assert f"tls://{user}@nats-0.nats.example:4222?creds=/etc/rescind/nats-user/user.creds," in env
        assert "NATS_PASSWORD" not in env
    own = {"nats": {"external": {"auth": "creds"}}}
    assert "own NATS takes passwords" in helm("template", CHART, values=own, fails=True)
