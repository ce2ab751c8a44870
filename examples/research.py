"""The question changes from latency to cost. Its owner says so in words, sees the price, and accepts."""

import rescind


def interpret(words: str, intent: rescind.Intent) -> rescind.Reading:
    """Stands in for a model; see rescind.integrations.pydantic_ai.Interpreter."""
    if "cost" in words:
        return rescind.Reading("amend", rescind.Patch(parameters={"measure": "cost"}))
    return rescind.Reading("unclear")


with rescind.blocking.connect() as client:
    intent = client.create("Compare message queues", parameters={"topic": "queues", "measure": "latency"})
    with client.run(intent.id, version=1) as run:
        sources = run.keep(
            "sources", ["a paper", "a manual"], kind="evidence", depends_on=["parameters.topic"]
        )
        claims = run.keep(
            "claims", ["A is fastest"], kind="evidence", depends_on=[sources, "parameters.measure"]
        )
        run.keep("conclusion", "use A", depends_on=[claims])

    proposal = client.tell(intent.id, "actually, what matters is cost", interpret)
    print("proposed:", proposal.patch.parameters, proposal.relation)

    forecast = client.preview_amend(intent.id, parameters=proposal.patch.parameters)
    for artifact in sorted(forecast.kept + forecast.not_kept, key=lambda artifact: artifact.name):
        print(f"{artifact.name}: {artifact.validity}" + (f" ({artifact.why})" if artifact.why else ""))

    client.accept(intent.id, proposal)
    print(client.progress(intent.id).line)
