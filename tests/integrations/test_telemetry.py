"""Traces, metrics and logs, as a collector, Prometheus and a log shipper would get them."""

import asyncio
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

import rescind
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_fence import measures, subjects
from tests.support import traced_worker as traced
from tests.support.api import ok
from tests.support.harness import news, perform, until
from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.tool_calls import caller

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "card 4111 1111"
RULES = yaml.safe_load((ROOT / "helm/rescind/files/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "helm/rescind/files/dashboard.json").read_text())["panels"]
QUERIES = [rule["expr"] for rule in RULES] + [
    target["expr"] for panel in PANELS for target in panel["targets"]
]


@pytest.fixture
def collector(monkeypatch):
    """An OTLP endpoint, which the processes started afterwards are pointed at in the standard way."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(body := self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/v1/traces":
                for part in ExportTraceServiceRequest.FromString(body).resource_spans:
                    server.spans += (span for scope in part.scope_spans for span in scope.spans)
            else:
                for part in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                    server.metrics |= {
                        metric.name for scope in part.scope_metrics for metric in scope.metrics
                    }
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.spans, server.metrics = [], [], set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "200")
        yield server
        server.shutdown()


async def traced_worker(world, log=None, **options):
    profile = await world.profile("worker", **options)
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    command = [*RESCIND, "worker", "tests.support.traced_worker:worker"]
    child = world.enter_context(Child(command, env=env, cwd=ROOT, stdout=subprocess.PIPE, stderr=log))
    await asyncio.to_thread(child.process.stdout.readline)
    return child, profile.token


def lineages(spans):
    """For each span of the trace whose ancestors have all arrived, their names from the caller down."""
    by_id, found = {span.span_id.hex(): span for span in spans if span.trace_id.hex() == TRACE}, []
    for id in by_id:
        names = []
        while id in by_id:
            names.insert(0, by_id[id].name)
            id = by_id[id].parent_span_id.hex()
        found.append(tuple(names) if id == CALLER else None)
    return found


@pytest.mark.parametrize(
    ("how", "events"), [("intent.cancel", True), ("intent.cancel", False), ("group.change", True)]
)
async def test_one_trace_runs_from_a_cancel_to_each_token_and_the_seal(collector, own, worlds, how, events):
    own.start_plane("--role", "reconciler")
    own.start_plane("--role", "gate")
    world = await worlds(own)
    proxy, intent, api = await world.proxy(), await world.intent(groups=["g"]), await world.http()
    _, token = await traced_worker(world, via=proxy)
    await world.owner.submit_many([traced.idle(), traced.idle(), traced.buy(SECRET)], intent, version=1)
    await until(lambda: world.owner.operations(intent))
    await until(lambda: opened(world, intent, 3))

    with proxy.trap(lambda message: not events and message.subject.startswith(subjects.EVENTS)):
        path = f"/intents/{intent}/cancel" if how == "intent.cancel" else "/groups/g/cancel"
        ok(await api.post(path, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"}))
        by = ("publish rescind.events", "process rescind.events") if events else ()

        def connected():
            found = lineages(collector.spans)
            fired = found.count((how, *by, "fire token"))
            # An event and a heartbeat may race, and either joins the trace.
            all_fired = fired and fired + found.count((how, "fire token")) * events == 3
            return (
                all_fired
                and {(how, "reconcile"), (how, "examine", "check charge")} <= set(found)
                and None not in found
            )

        await until(connected)
    assert (await world.events(intent, "cancel_requested"))[0].trace_id == TRACE
    await until(lambda: "rescind.fence.duration" in collector.metrics)
    for secret in (SECRET, token, api.token, own.root_token):
        assert secret.encode() not in b"".join(collector.bodies)


async def opened(world, intent, count):
    return len(await world.events(intent, "run_opened")) == count


async def scrape(world, api):
    text = (await api.get(f"{world.deployment.http}/metrics")).text
    return text, [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_the_metrics_count_what_happened_and_cover_the_rules_and_the_dashboard(own, worlds, hold):
    own.start_plane()
    world = await worlds(own)
    intent, api, proxy = await world.intent(id="a private name"), await world.http(), await world.proxy()

    @rescind.effect
    def pay(op, card):
        hold()

    @rescind.effect
    def lost(op):
        raise ConnectionError

    async def total(name, **labels):
        samples = (await scrape(world, api))[1]
        return sum(
            s.value for s in samples if s.name == f"rescind_{name}" and labels.items() <= s.labels.items()
        )

    worker, deaf = await world.connect(), await world.connect(via=proxy, actor="deaf")
    await world.owner.submit_many([traced.idle() for _ in range(40)], intent, version=1)
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, await world.intent(), lost(), "lost")
    world.spawn(perform(worker, intent, pay(SECRET), "pay"))
    run, stopped = await world.idle_run(deaf, intent)
    await until(lambda: hold.arrivals)
    with proxy.trap(news):
        await world.owner.cancel(intent)
        with pytest.raises(rescind.Revoked):
            await run.perform(pay(SECRET), key="late")
    await until(lambda: total("classification_duration_seconds_count"))
    assert await total("quiet_duration_seconds_count") == 0
    hold.release()
    await stopped
    for name in ("quiet", "queue_cancellation"):
        await until(lambda name=name: total(f"{name}_duration_seconds_count"))

    expected = {"admitted_total": 2, "stale_commits_refused_total": 1, "landed_after_fence_total": 1}
    expected |= {"handed_over_total": 1, "tasks_dropped_total": 40, "receipts_corrected_total": 0}
    timed = "fence", "classification", "reconciliation", "quiet", "queue_cancellation"
    expected |= {f"{name}_duration_seconds_count": 1 for name in timed}
    assert {name: await total(name) for name in expected} == expected
    assert [await total("propagation_duration_seconds_count", via=via) for via in ("event", "gate")] == [1, 1]
    fenced, *ended = await world.events(intent, "cancel_requested", "run_ended")
    waits = [(event.at - fenced.at).total_seconds() for event in ended]
    assert await total("wasted_compute_seconds_total") == pytest.approx(sum(waits))
    assert await total("quiet_duration_seconds_sum") == pytest.approx(max(waits), abs=0.002)
    assert await total("calls_failed_total") == 0
    await (await caller(world)).fail("seat")
    assert (await total("calls_failed_total"), await total("handed_over_total")) == (1, 1)

    text, samples = await scrape(world, api)
    labels = {label for sample in samples for label in sample.labels}
    for query in QUERIES:
        assert set(re.findall(r"rescind_\w+", query)) <= {sample.name for sample in samples}, query
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query) + re.findall(r"{(\w+)[=!]", query))
        assert set(re.findall(r"\w+", grouped)) <= labels, query
    assert not [private for private in (intent, world.tenant, SECRET, "deaf") if private in text]
    manual = (ROOT / "docs/deployment/telemetry.md").read_text()
    for measure in measures.ALL:
        name = measure.name.replace(".", "_")
        assert name in " ".join(QUERIES)
        assert f"`{name.removeprefix('rescind_')}" in manual


async def by_label(world, api, name, label):
    samples = (await scrape(world, api))[1]
    return {s.labels[label]: s.value for s in samples if s.name == f"rescind_{name}" and s.value}


async def test_each_error_counts_once_wherever_it_was_raised_and_so_does_losing_redis(own, worlds):
    own.start_plane()
    world = await worlds(own)
    path, api = f"/intents/{await world.intent()}", await world.http()
    await api.get(path, headers={"Authorization": "Bearer wrong"})
    await api.post(f"{path}/cancel", json={"scop": "a"})
    await api.post(f"{path}/cancel", headers={"If-Match": "*"})
    await api.get("/intents/nobody")
    with pytest.raises(rescind.NotFound):
        await world.owner.get("nobody")
    with pytest.raises(rescind.Forbidden):
        await world.enter_async_context(rescind.connect(own.nats.url("people"), "wrong"))
    expected = {"unauthenticated": 1, "malformed": 1, "conflict": 1, "not_found": 2, "forbidden": 1}
    assert await by_label(world, api, "request_errors_total", "code") == expected

    async def noticed():
        return "unavailable" in await by_label(world, api, "request_errors_total", "code")

    own.redis.child.kill()
    await until(noticed)


async def test_a_decision_is_timed_as_a_fence_if_it_made_one(own, worlds):
    own.start_plane()
    world = await worlds(own)
    inbox, api = f"/intents/{await world.intent()}/inbox", await world.http()
    for action, timed in (("decline", {}), ("accept", {"proposal.decide": 1})):
        made = ok(await api.post(inbox, json={"reason": "paid", "stop": "cancelled"}), 201)
        ok(await api.post(f"{inbox}/{made['id']}/{action}"))
        assert await by_label(world, api, "fence_duration_seconds_count", "method") == timed


async def test_a_stop_of_an_http_run_joins_the_trace_of_its_cause(collector, own, worlds):
    own.start_plane()
    world = await worlds(own)
    path, api = f"/intents/{await world.intent()}", await world.http("admin")
    run = ok(await api.post(f"{path}/runs", json={"version": 1}), 201)["run"]
    ok(await api.post(f"{path}/cancel", headers={"traceparent": f"00-{TRACE}-{CALLER}-01"}))
    ok(await api.post(f"{path}/runs/{run}/heartbeat", json={"lease": 30}), 409)
    await until(lambda: ("intent.cancel", "fire token") in lineages(collector.spans))


async def test_the_backlog_grows_without_a_reconciler_and_drains_with_one(own, worlds):
    gate = own.start_plane("--role", "gate")
    world = await worlds(own)
    api = await world.http()
    for _ in range(3):
        await world.owner.cancel(await world.intent())

    async def backlog_is(wanted):
        samples = (await scrape(world, api))[1]
        return {s.labels["queue"]: s.value for s in samples if s.name == "rescind_backlog"} == wanted | {
            "journal": 0
        }

    await until(lambda: backlog_is({"sweeps": 3, "events": 6, "checks": 0}))
    await asyncio.to_thread(own.start_plane, "--role", "reconciler")
    own.http = gate.http
    await until(lambda: backlog_is({"sweeps": 0, "events": 0, "checks": 0}))


def test_prometheus_accepts_the_rules_and_the_dashboard_and_alerts_on_a_first_correction(tmp_path):
    promtool = program("promtool", "prometheus", debian=True)
    queries = [
        {"record": f"panel{n}", "expr": re.sub(r"\$__\w+", "5m", query)} for n, query in enumerate(QUERIES)
    ]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": queries}]}))
    series = {"rescind_receipts_corrected_total": "0x10 1x10", 'rescind_backlog{queue="events"}': "0x20"}
    firing = {"labels": '{alertname="RescindReceiptCorrected"}', "value": 1}
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": "count by (alertname) (ALERTS)", "eval_time": at, "exp_samples": samples}
            for at, samples in (("9m", []), ("15m", [firing]))
        ],
    }
    files = [str(ROOT / "helm/rescind/files/alerts.yaml"), "panels.yaml"]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": files, "tests": [case]}))
    for arguments in (["check", "rules", *files], ["test", "rules", "test.yaml"]):
        ended = subprocess.run([promtool, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr


async def test_json_logs_have_trace_ids_and_neither_tokens_nor_arguments(own, worlds, monkeypatch, tmp_path):
    monkeypatch.setenv("RESCIND_LOG_FORMAT", "json")
    monkeypatch.setenv("RESCIND_LOG_LEVEL", "debug")
    with (path := tmp_path / "log").open("ab") as log:
        own.start_plane(stderr=log)
        world = await worlds(own)
        _, token = await traced_worker(world, log)
    intent, api = await world.intent(), await world.http()
    await world.task_when(
        intent, (await world.owner.submit(traced.crash(SECRET), intent, version=1)).id, "failed"
    )
    ok(await api.post(f"/intents/{intent}/cancel"))

    entries = [json.loads(line) for line in path.read_text().splitlines()]
    [cancel] = [entry for entry in entries if entry["message"].startswith("intent.cancel")]
    assert cancel["trace_id"] == (await world.events(intent, "cancel_requested"))[0].trace_id
    [crash] = [entry for entry in entries if entry.get("error") == "ValueError"]
    assert crash["stack"][-1].endswith("in crash")
    for secret in (SECRET, token, api.token, own.root_token, own.nats.url("workers").partition("@")[0]):
        assert secret not in path.read_text()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("RESCIND_LOG_FORMAT", "xml"), ("OTEL_TRACES_EXPORTER", "zipkin"), ("RESCIND_HTTP", "8080")],
)
async def test_a_setting_that_cannot_be_honoured_is_named(cli, variable, value):
    servers = ["--redis", "redis://127.0.0.1:1", "--nats", "nats://127.0.0.1:1"]
    assert repr(value) in await cli("serve", *servers, exits=2, **{variable: value})
