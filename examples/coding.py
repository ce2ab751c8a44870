"""Library A becomes library B in the middle of a refactor. The scan is kept; the patch cannot be merged."""

import rescind

merged: list[str] = []


@rescind.effect(target="repository", reversibility="reversible")
def merge(op: rescind.Operation, patch: str) -> None:
    merged.append(patch)


def refactor(run: rescind.blocking.Run) -> rescind.Artifact:
    scan = run.artifact("scan")
    if scan is None or scan.validity != "reusable":
        print("scanning the repository")
        scan = run.keep("scan", ["cart.py", "pay.py"], depends_on=[run.observe("main", "4f2a")])
    library = run.intent.parameters["library"]
    notes = run.keep(f"research on {library}", "...", kind="search_node", depends_on=["parameters.library"])
    patch = run.keep("patch", f"use {library}", kind="candidate", depends_on=[scan, notes])
    run.verify("tests", True, "212 passed", of=patch)
    return patch


with rescind.blocking.connect() as client:
    intent = client.create("Replace our HTTP code", parameters={"library": "A"})
    with client.run(intent.id, version=1) as run:
        old_patch = refactor(run)

    client.amend(intent.id, expected_version=1, parameters={"library": "B"}, reason="A is unmaintained")
    for artifact in sorted(client.artifacts(intent.id), key=lambda artifact: artifact.name):
        print(f"{artifact.name}: {artifact.validity}")

    with run.take_up(2) as run:
        try:
            run.perform(merge(old_patch.value), key="merge", candidate=old_patch)
        except rescind.Refused as refused:
            print(refused)
        patch = refactor(run)
        run.perform(merge(patch.value), key="merge", candidate=patch)
    print("merged:", merged)
