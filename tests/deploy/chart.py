"""Running helm on the chart, and finding things in what it renders."""

import json
import os
import subprocess
import tempfile

import yaml

from tests.support.paths import ROOT
from tests.support.programs import program

CHART = ROOT / "helm/rescind"
PRODUCTION = ("--values", CHART / "values-production.yaml")
SHOP = {
    "image": "shop:1",
    "target": "tests.deploy.shop:worker",
    "grants": [{"effect": "pay", "remote": True}],
}
PAYMENTS = {"image": "payments:1", "target": "tests.deploy.shop:pay", "grants": [{"effect": "pay"}]}
POOLS = {"workers": {"shop": SHOP}, "gateways": {"payments": PAYMENTS}}


def helm(*arguments, values=None, kubeconfig=os.devnull, fails=False):
    """It never sees the developer's own cluster or settings."""
    command = [program("helm", "kubernetes-helm"), *arguments]
    if values is not None:
        command += ["--values", "-"]
        values = json.dumps({"image": {"repository": "rescind"}} | values)
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "KUBECONFIG": str(kubeconfig)}
        ended = subprocess.run(command, input=values or "", env=env, capture_output=True, text=True)
    assert bool(ended.returncode) == fails, ended.stderr + ended.stdout
    return ended.stderr if fails else ended.stdout


def render(values, *flags, release="rescind"):
    """By kind and name."""
    found = list(filter(None, yaml.safe_load_all(helm("template", release, CHART, *flags, values=values))))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in found}
    assert len(objects) == len(found)
    return objects


def pods(objects):
    """Each pod or template of one, by its component."""
    made = [each if each["kind"] == "Pod" else each.get("spec", {}).get("template") for each in objects]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in made if pod}


def container(objects, component):
    [only] = pods(objects.values())[component]["spec"]["containers"]
    return only
