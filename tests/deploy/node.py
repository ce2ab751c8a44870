"""Starts containers as local processes. It moves their ports and paths, and changes nothing else."""

import base64
import os
import re
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from rescind_controlplane.devtools.local import programs
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import free_port
from tests.conftest import MARK
from tests.deploy.chart import ROOT, pods

_PATIENCE = 100


def eventually(condition):
    give_up = time.monotonic() + _PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.1)
    return value


class Machine(ExitStack):
    """`services` are host names with their ports."""

    def __init__(self, folder, services):
        super().__init__()
        self.folder, self._count = folder, 0
        self.ports = {port: free_port() for port in services.values()}
        self._hosts = {f"@{host}:{port}": f"@127.0.0.1:{self.ports[port]}" for host, port in services.items()}
        redis, nats = programs.find(programs.REDIS), programs.find(programs.NATS)
        self._old_nats = nats.version() < (2, 10)
        client = Path(redis.path).with_name(Path(redis.path).name.replace("server", "cli"))
        (tools := folder / "bin").mkdir()
        for name, command, env in (
            ("rescind", RESCIND, {}),
            ("python", RESCIND[:1], {}),
            ("redis-server", [redis.path], redis.env),
            ("redis-cli", [str(client)], redis.env),
            ("nats-server", [nats.path], nats.env),
        ):
            libraries = shlex.quote(env.get("LD_LIBRARY_PATH", ""))
            script = f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {shlex.join(command)} "$@"\n'
            (tools / name).write_text(script)
            (tools / name).chmod(0o755)
        self.base = {name: os.environ[name] for name in (MARK, "PYTHONPATH") if name in os.environ}
        self.base["PATH"] = f"{tools}:{os.defpath}"

    def launch(self, name, command, env, files, volumes, ports):
        """`files` are by path, and `volumes` outlast the process."""
        self._count += 1
        (own := self.folder / f"{name}-{self._count}").mkdir()
        ports = {port: self.ports.get(port) or free_port() for port in ports}
        moves = self._hosts | {"0.0.0.0": "127.0.0.1"} | {path: f"{own}{path}" for path in files}
        moves |= {str(port): str(there) for port, there in ports.items()}
        for path in volumes:
            moves[path] = str(self.folder / f"{name}-volume")
            Path(moves[path]).mkdir(exist_ok=True)
        # Not within a word, such as a password or a hash.
        pattern = "|".join(
            rf"{'' if old[0] == '@' else '(?<![A-Za-z0-9])'}{re.escape(old)}\b" for old in moves
        )

        def moved(text):
            return re.sub(pattern, lambda found: moves[found[0]], text)

        for path, text in files.items():
            if self._old_nats:
                text = re.sub(r"sync_interval: .*", "", text)
            Path(moves[path]).parent.mkdir(parents=True, exist_ok=True)
            Path(moves[path]).write_text(moved(text) if path.endswith(".conf") else text)
        env = self.base | {key: moved(value) for key, value in env.items()}
        with (own / "log").open("wb") as log:
            child = Child(list(map(moved, command)), env=env, cwd=ROOT, stdout=log, stderr=log)
        child.ports, child.env, child.log = ports, env, (own / "log").read_text
        child.passes = lambda check: (
            not subprocess.call(list(map(moved, check)), env=env, stderr=subprocess.DEVNULL)
        )
        return self.enter_context(child)


class Node(Machine):
    def __init__(self, folder, objects):
        servers = {
            name: each["spec"]["ports"][0]["port"]
            for (kind, name), each in objects.items()
            if kind == "Service" and ("StatefulSet", name) in objects
        }
        super().__init__(folder, servers)
        self.objects, self.running = objects, {}
        self.http = self.enter_context(httpx.Client(trust_env=False))

    def data(self, kind, name):
        found = self.objects[kind, name]["data"]
        return {k: base64.b64decode(v).decode() for k, v in found.items()} if kind == "Secret" else found

    def start(self, component):
        spec = pods(self.objects.values())[component]["spec"]
        [container], env, files, kept = spec["containers"], {}, {}, []

        def expanded(text):
            return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)

        for variable in container["env"]:
            if "value" in variable:
                env[variable["name"]] = expanded(variable["value"])
                continue
            ref = variable["valueFrom"]["secretKeyRef"]
            if ref["key"] in (secret := self.data("Secret", ref["name"])) or not ref.get("optional"):
                env[variable["name"]] = secret[ref["key"]]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume, content = volumes.get(mount["name"]), {}
            if volume is None:
                kept.append(mount["mountPath"])
            elif "configMap" in volume:
                content = self.data("ConfigMap", volume["configMap"]["name"])
            elif "secret" in volume:
                content = self.data("Secret", volume["secret"]["secretName"])
                content = {item["path"]: content[item["key"]] for item in volume["secret"]["items"]}
            files |= {f"{mount['mountPath']}/{key}": text for key, text in content.items()}
        command = list(map(expanded, container["command"] + container.get("args", [])))
        named = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
        pod = self.launch(component, command, env, files, kept, named.values())
        pod.container, pod.grace = container, spec.get("terminationGracePeriodSeconds", 30)
        pod.port = {name: pod.ports[port] for name, port in named.items()}
        return pod

    def probe(self, pod, kind):
        assert pod.alive, pod.log()
        probe = pod.container[f"{kind}Probe"]
        if "exec" in probe:
            return pod.passes(probe["exec"]["command"])
        with suppress(OSError, httpx.TransportError):
            if get := probe.get("httpGet"):
                return self.http.get(f"http://127.0.0.1:{pod.port[get['port']]}{get['path']}").is_success
            with socket.create_connection(("127.0.0.1", pod.port[probe["tcpSocket"]["port"]])):
                return True
        return False

    def ready(self, pod):
        eventually(lambda: all(self.probe(pod, kind) for kind in ("startup", "readiness", "liveness")))
        return pod

    def finish(self, pod):
        assert pod.process.wait(_PATIENCE) == 0, pod.log()
        return pod.log()

    def stop(self, pod):
        pod.process.terminate()
        # NATS 2.9 exits with 1 when it is asked to stop.
        assert pod.process.wait(pod.grace) == 0 or "Server Exiting" in pod.log(), pod.log()

    def install(self):
        """Everything at once, in no helpful order."""
        for (kind, _), each in self.objects.items():
            if kind in ("Deployment", "StatefulSet"):
                [component] = pods([each])
                self.running[component] = [self.start(component) for _ in range(each["spec"]["replicas"])]
        self.finish(self.start("provision"))
        for replicas in self.running.values():
            for pod in replicas:
                self.ready(pod)

    def roll(self, component):
        """A Deployment starts the new pod first, and a StatefulSet stops the old one first."""
        for n, old in enumerate(replicas := self.running[component]):
            if stateful := component in ("redis", "nats"):
                self.stop(old)
            replicas[n] = self.ready(self.start(component))
            if not stateful:
                self.stop(old)
