"""A PostgreSQL server of the tests' own, from the machine's programs or else a distribution's packages."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg

from rescind_controlplane.devtools.local import fetch
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import HOST, free_port
from tests.support.harness import PATIENCE

# PostgreSQL refuses to run as root. Not `Popen(user=...)`: the tether's watcher must stay with us.
BECOME = (
    "import os, sys; _, uid, gid, *command = sys.argv; "
    "os.setgroups([]); os.setgid(int(gid)); os.setuid(int(uid)); os.execv(command[0], command)"
)


def programs_under(root):
    servers = [*root.glob("usr/lib/postgresql/*/bin/postgres"), *root.glob("bin/postgres")]
    return servers[0].parent if servers else None


def find_programs(folder):
    """Their folder and environment. They are not fetched into the cache, which is private to its user."""
    on_path = shutil.which("initdb")
    if found := programs_under(Path("/")) or (on_path and Path(on_path).resolve().parent):
        return found, dict(os.environ)
    problems = []
    for source in fetch.sources():
        try:
            source.fetch(["postgresql"], root := folder / source.folder)
        except fetch.Failed as error:
            problems.append(str(error))
            continue
        if found := programs_under(root):
            libraries = [*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*")]
            return found, os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
    raise RuntimeError(f"PostgreSQL is not installed, and could not be fetched: {problems}")


class Postgres(contextlib.ExitStack):
    def start(self, fsync=False):
        # Not under pytest's folder, which another user cannot enter.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rescind-postgres-")))
        self._programs, self._env = find_programs(self._folder)
        self._password, self._become = secrets.token_hex(8), []
        (self._folder / "password").write_text(self._password)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._become = [sys.executable, "-I", "-c", BECOME, str(nobody.pw_uid), str(nobody.pw_gid)]
            for path in (self._folder, self._folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U tests -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        assert self._run("initdb", options).process.wait() == 0, self._log()
        # Another process may take a free port before the server does.
        assert any(self._serve(fsync) for _ in range(3)), self._log()
        return self

    def emptied(self):
        """SQLAlchemy's URL for a database with nothing in it."""
        url = f"postgresql://tests:{self._password}@{HOST}:{self._port}/postgres"
        with psycopg.connect(url) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return url.replace("postgresql:", "postgresql+psycopg:")

    def _serve(self, fsync):
        self._port = free_port()
        settings = f"-c unix_socket_directories= -c fsync={fsync} -c jit=off"
        server = self._run("postgres", f"-D data -h {HOST} -p {self._port} {settings}")
        # After SIGTERM it would wait for its clients to leave.
        self.callback(server.process.send_signal, signal.SIGINT)
        give_up = time.monotonic() + PATIENCE
        while server.alive and time.monotonic() < give_up:
            if "ready to accept connections" in self._log():
                return True
            time.sleep(0.02)
        return False

    def _run(self, program, options):
        command = [*self._become, self._programs / program, *options.split()]
        with (self._folder / "log").open("w") as log:
            return self.enter_context(
                Child(command, cwd=self._folder, env=self._env, stdout=log, stderr=subprocess.STDOUT)
            )

    def _log(self):
        return (self._folder / "log").read_text()
