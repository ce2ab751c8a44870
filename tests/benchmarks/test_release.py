"""That a comparison with another release runs that release's code, or is refused."""

import argparse
import subprocess
import sys

import pytest

from benchmarks import release


def test_a_process_imports_every_package_from_the_revision():
    first = release.named(release.FIRST)
    for name in ("rescind", "rescind_fence", "rescind_reconciler", "rescind_controlplane"):
        code = f"import importlib.util; print(importlib.util.find_spec('{name}').origin)"
        found = subprocess.check_output([sys.executable, "-c", code], env=first.env, text=True)
        assert found.startswith(str(first.folder))


def test_what_is_not_rescind_is_refused(tmp_path):
    with pytest.raises(argparse.ArgumentTypeError, match="no package in controlplane/"):
        release.named(str(tmp_path))
    with pytest.raises(argparse.ArgumentTypeError, match="neither a folder nor a revision"):
        release.named("no-such-revision")
