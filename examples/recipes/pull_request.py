"""Open a pull request through GitHub's REST API, which can be probed but not sealed.

GITHUB_TOKEN=... python pull_request.py https://api.github.com OWNER REPOSITORY HEAD BASE TITLE
"""

import argparse
import hashlib
import os

import rescind
from rescind.targets.http import Request, Service


def marker(op: rescind.Operation) -> str:
    """GitHub keeps no idempotency key, so the description carries one where readers do not see it."""
    return f"<!-- rescind {hashlib.sha256(op.idempotency_key.encode()).hexdigest()} -->"


def pull_request_effect(url: str, token: str) -> rescind.Effect:
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}
    github = Service(url, headers=headers)

    @github.effect(
        target="github",
        # It can be closed, but people have been notified by then.
        reversibility="compensatable",
        settles_within=10,
        key=lambda owner, repository, head, base, title: f"pull {owner}/{repository} {head} into {base}",
        refusals=[401, 403, 404, 422],
        result=lambda response: response.json()["html_url"],
    )
    def open_pull_request(
        op: rescind.Operation, owner: str, repository: str, head: str, base: str, title: str
    ) -> Request:
        pull = {"title": title, "head": head, "base": base, "body": marker(op)}
        return Request("POST", ["repos", owner, repository, "pulls"], json=pull)

    @open_pull_request.probe
    async def find_pull_request(
        op: rescind.Operation, owner: str, repository: str, head: str, base: str, title: str
    ) -> rescind.Finding:
        def ours(page):
            return next(
                (pull["html_url"] for pull in page.json() if marker(op) in (pull["body"] or "")), None
            )

        # One that has been closed or given another base since was still opened.
        params = {"head": head if ":" in head else f"{owner}:{head}", "state": "all", "per_page": 100}
        return await github.probe(["repos", owner, repository, "pulls"], params=params, find=ours)

    return open_pull_request


def main() -> None:
    parser = argparse.ArgumentParser(description="Open a pull request under an intent.")
    for name in ("url", "owner", "repository", "head", "base", "title"):
        parser.add_argument(name)
    given = parser.parse_args()
    token = os.environ.get("GITHUB_TOKEN") or parser.error("set GITHUB_TOKEN")

    open_pull_request = pull_request_effect(given.url, token)
    call = open_pull_request(given.owner, given.repository, given.head, given.base, given.title)
    with rescind.blocking.connect(effects=[open_pull_request]) as client:
        intent = client.create(f"Propose {given.head}")
        with client.run(intent.id, version=intent.version) as run:
            try:
                print("opened", run.perform(call))
            except rescind.Ambiguous:
                # This waits for the probe. It sends nothing while the first request may have landed.
                print("found", run.perform(call, wait=60))


if __name__ == "__main__":
    main()
