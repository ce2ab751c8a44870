"""The chart on a real kube-apiserver. It has no controllers and no nodes, so nothing starts."""

import base64
import json
import secrets
import ssl
from contextlib import ExitStack, suppress

import httpx
import pytest
import trustme
import yaml

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import free_port
from tests.deploy.chart import CHART, POOLS, PRODUCTION, SHOP, helm, pods
from tests.deploy.node import eventually
from tests.support.programs import program

KINDS = {
    "Deployment": "apis/apps/v1/deployments",
    "StatefulSet": "apis/apps/v1/statefulsets",
    "Job": "apis/batch/v1/jobs",
    "Service": "api/v1/services",
    "ConfigMap": "api/v1/configmaps",
    "ServiceAccount": "api/v1/serviceaccounts",
    "NetworkPolicy": "apis/networking.k8s.io/v1/networkpolicies",
    "Ingress": "apis/networking.k8s.io/v1/ingresses",
    "PodDisruptionBudget": "apis/policy/v1/poddisruptionbudgets",
    "HorizontalPodAutoscaler": "apis/autoscaling/v2/horizontalpodautoscalers",
    "ServiceMonitor": "apis/monitoring.coreos.com/v1/servicemonitors",
    "PrometheusRule": "apis/monitoring.coreos.com/v1/prometheusrules",
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, token, authority = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    url = f"https://127.0.0.1:{port}"
    etcd = {"data-dir": "etcd", "unsafe-no-fsync": "true", "listen-client-urls": store}
    etcd |= {"advertise-client-urls": store, "listen-peer-urls": peers}
    etcd |= {"initial-advertise-peer-urls": peers, "initial-cluster": f"default={peers}"}
    apiserver = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": "server.pem",
        "tls-private-key-file": "server.pem",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": url,
        "service-account-key-file": "accounts.pem",
        "service-account-signing-key-file": "accounts.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "c", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    paths = program("etcd", "etcd"), program("kube-apiserver", "kubernetes-server")
    with ExitStack() as stack:
        log, servers = stack.enter_context((folder / "log").open("wb")), []
        for path, flags in zip(paths, (etcd, apiserver), strict=True):
            command = [path, *(f"--{name}={value}" for name, value in flags.items())]
            servers.append(Child(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(servers[-1].kill)
        trusting = ssl.create_default_context(cafile=folder / "ca.pem")
        headers = {"Authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, headers=headers, verify=trusting, trust_env=False, timeout=60)
        stack.enter_context(client)

        def ready():
            assert all(server.alive for server in servers), (folder / "log").read_text()[-2000:]
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        eventually(ready)
        for kind in ("ServiceMonitor", "PrometheusRule"):
            define(client, kind)
        client.kubeconfig = folder / "kubeconfig"
        yield client


def define(api, kind):
    """In place of the Prometheus Operator's definition, one that takes any fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    eventually(lambda: api.get(KINDS[kind]).is_success)


class Release:
    def __init__(self, api):
        self.api, self.namespace = api, f"n{secrets.token_hex(4)}"
        self.core = f"/api/v1/namespaces/{self.namespace}"
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()

    def helm(self, *arguments, **options):
        return helm(*arguments, "--namespace", self.namespace, kubeconfig=self.api.kubeconfig, **options)

    def objects(self):
        found = []
        for kind, path in KINDS.items():
            group, _, plural = path.rpartition("/")
            listed = self.api.get(f"{group}/namespaces/{self.namespace}/{plural}").json()["items"]
            found += (each | {"kind": kind} for each in listed)
        return found

    def secret(self):
        return self.api.get(f"{self.core}/secrets/rescind-credentials").json()["data"]

    def admitted(self):
        """A workload is accepted whatever its pods are like, so each pod is offered by itself."""
        found = pods(
            [*self.objects(), *filter(None, yaml.safe_load_all(self.helm("get", "hooks", "rescind")))]
        )
        for component, pod in found.items():
            spec = pod["spec"]
            if component in ("redis", "nats"):
                spec["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": "data"}})
            offer = {"metadata": {"name": component}, "spec": spec}
            answer = self.api.post(f"{self.core}/pods?dryRun=All&fieldValidation=Strict", json=offer)
            assert answer.status_code == 201, answer.text
        del spec["containers"][0]["securityContext"]
        assert "violates PodSecurity" in self.api.post(f"{self.core}/pods?dryRun=All", json=offer).text
        return set(found)


def test_credentials_outlast_an_upgrade_a_rollback_and_a_reinstall(api):
    release = Release(api)

    def jobs():
        return [each["metadata"]["name"] for each in release.objects() if each["kind"] == "Job"]

    assert "helm test rescind" in release.helm("install", "rescind", CHART, values=POOLS)
    first, [job] = release.secret(), jobs()
    assert len(set(first.values())) == len(first)
    assert release.admitted() == {
        *("gate", "reconciler", "redis", "nats", "provision", "test", "worker-shop", "gateway-payments")
    }

    more = POOLS | {"workers": {"shop": SHOP, "post": SHOP}, "policy": "rules: []"}
    release.helm("upgrade", "rescind", CHART, "--set", "image.tag=next", values=more)
    second = release.secret()
    assert second.items() > first.items()
    assert set(second) - set(first) == {"worker-post-token", "worker-post-nats-password"}
    assert [name == job for name in jobs()] == [False]

    release.helm("rollback", "rescind")
    assert (release.secret(), jobs()) == (second, [job])

    release.helm("uninstall", "rescind")
    assert release.objects() == []
    release.helm("install", "rescind", CHART, values=POOLS)
    assert release.secret() == second

    api.delete(f"{release.core}/secrets/rescind-credentials").raise_for_status()
    assert "would lock out" in release.helm("upgrade", "rescind", CHART, values=POOLS, fails=True)


def test_no_rollback_brings_back_a_root_token_that_was_replaced(api):
    release = Release(api)
    path = f"{release.core}/secrets/rescind-credentials"

    def change(**patch):
        api.patch(
            path, json=patch, headers={"Content-Type": "application/merge-patch+json"}
        ).raise_for_status()
        return release.secret()

    release.helm("install", "rescind", CHART, values={})
    old, new = release.secret()["root-token"], base64.b64encode(b"n" * 30).decode()
    change(data={"root-token": new, "previous-root-token": old}, metadata={"annotations": {"mine": "kept"}})
    release.helm("upgrade", "rescind", CHART, values=POOLS)
    rotated = change(data={"previous-root-token": None})
    assert (rotated["root-token"], "worker-shop-token" in rotated) == (new, True)
    metadata = api.get(path).json()["metadata"]
    assert metadata["annotations"]["mine"] == "kept"

    release.helm("upgrade", "rescind", CHART, values=POOLS)
    for revision in ("2", "1"):
        release.helm("rollback", "rescind", revision)
        assert release.secret() == rotated
    assert api.get(path).json()["metadata"]["uid"] == metadata["uid"]


def test_the_production_values_install_with_every_option_on(api):
    release = Release(api)
    values = {
        "workers": {"shop": SHOP | {"autoscaling": {"enabled": True}, "natsCertSecret": "shop"}},
        "gateways": {"payments": POOLS["gateways"]["payments"] | {"restrictEgress": True}},
        "gate": {"tlsSecret": "gate", "nodeSelector": {"pool": "a"}, "podAnnotations": {"a": "b"}},
        "reconciler": {"retention": {"after": "30d", "archiveClaim": "archive"}},
        "monitoring": {"tlsConfig": {"serverName": "rescind.example"}},
    }
    release.helm("install", "rescind", CHART, *PRODUCTION, values=values)
    assert {each["kind"] for each in release.objects()} == set(KINDS) - {"StatefulSet"}
    assert release.admitted() == {
        "gate",
        "reconciler",
        "provision",
        "test",
        "worker-shop",
        "gateway-payments",
    }


def test_a_pools_variable_takes_the_place_of_a_shared_one(api):
    release, own = Release(api), {"name": "RESCIND_LOG_FORMAT", "value": "text"}
    release.helm("install", "rescind", CHART, values={"workers": {"shop": SHOP | {"env": [own]}}})
    [container] = pods(release.objects())["worker-shop"]["spec"]["containers"]
    assert [each for each in container["env"] if each["name"] == own["name"]] == [own]


def test_an_upgrade_that_would_stop_a_server_or_end_halfway_changes_nothing(api):
    release, values = Release(api), {"credentials": {"existingSecret": "mine"}}
    keys = ["redis-password", *(f"{user}-nats-password" for user in ("controlplane", "root", "app", "test"))]
    keys += [f"{user}-token" for user in ("root", "app", "test")]
    secret = {"metadata": {"name": "mine"}, "stringData": {key: key * 3 for key in keys}}
    api.post(f"{release.core}/secrets", json=secret).raise_for_status()
    release.helm("install", "rescind", CHART, values=values)
    before = release.objects()

    def refusal(more):
        return release.helm("upgrade", "rescind", CHART, values=values | more, fails=True)

    assert "has no worker-shop-token" in refusal({"workers": {"shop": SHOP}})
    assert "--cascade=orphan" in refusal({"redis": {"storageGi": 16}})
    assert "--cascade=orphan" in refusal({"nats": {"storageClass": "fast"}})
    for key, value in (("app-nats-password", "4e2f"), ("redis-password", "one/two"), ("root-token", "tiny")):
        changed = secret | {"data": {key: base64.b64encode(value.encode()).decode()}}
        changed["stringData"] = {other: other * 3 for other in keys if other != key}
        api.put(f"{release.core}/secrets/mine", json=changed).raise_for_status()
        assert f"{key} in the Secret mine" in (said := refusal({}))
        assert value not in said
    assert release.objects() == before
