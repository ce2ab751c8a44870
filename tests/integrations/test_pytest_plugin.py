"""The plugin as a user meets it: from another project, in another pytest."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tomllib

import pytest

from rescind_controlplane.devtools.local.child import Child
from tests.conftest import MARK, assert_all_end
from tests.support.paths import ROOT

PLUGIN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"][
    "rescind"
]


@pytest.fixture
def run_pytest(tmp_path):
    """Runs the tests in `tmp_path`, and fails if they leave a process behind."""
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nfilterwarnings = error\npythonpath = '{ROOT}'\n")
    # A developer's own settings, which lead nowhere if they are ever used.
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "stack.json").write_text("not to be read")
    mark = secrets.token_hex(8)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "RESCIND_URL": "the developer's",
        "RESCIND_TOKEN": "the developer's",
        "RESCIND_DATA": str(tmp_path / "theirs"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        MARK: os.environ[MARK] + mark,
    }

    def run(*arguments, exits=0, **more):
        command = [sys.executable, "-m", "pytest", "-p", PLUGIN, f"--basetemp={tmp_path / 'tmp'}", *arguments]
        with Child(
            command, cwd=tmp_path, env=env | more, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            output = child.process.stdout.read()
            assert child.process.wait() == exits, output
        assert_all_end(mark)
        return output

    return run


def test_a_users_suite_passes(run_pytest, tmp_path, bank):
    shutil.copy(ROOT / "tests/support/users_suite.py", tmp_path / "test_theirs.py")
    output = run_pytest("-p", "anyio.pytest_plugin", BANK_PORT=str(bank.port), BANK_DATA=str(bank._database))
    assert re.search(r"= \d+ passed in ", output)


def test_the_pages_example_passes_and_a_failure_shows_the_workers_output(run_pytest, tmp_path):
    page = (ROOT / "docs/guides/test-a-stop.md").read_text()
    example = "\n".join(re.findall(r"^```py\n(.*?)^```$", page, re.M | re.S))
    failing = """
def test_fails(rescind_worker):
    rescind_worker("test_shop:worker").freeze()
    assert 0
"""
    (tmp_path / "test_shop.py").write_text(example + failing)
    output = run_pytest(exits=1)
    assert "1 failed, 2 passed" in output, output
    assert "rescind worker is running checkout" in output


def test_a_suite_that_does_not_use_it_loads_and_starts_nothing(run_pytest, tmp_path):
    (tmp_path / "test_other.py").write_text(
        f"""
import os, sys, threading, psutil

def test_untouched():
    ours = sorted(name for name in sys.modules if name.startswith(("rescind", "nats", "redis", "msgspec")))
    assert ours == ["rescind_controlplane", {PLUGIN!r}]
    assert threading.active_count() == 1
    assert [child for child in psutil.Process().children() if child.name() != "sh"] == []
    assert os.environ["RESCIND_URL"] == "the developer's"
"""
    )
    assert "1 passed" in run_pytest()
