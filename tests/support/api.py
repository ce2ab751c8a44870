"""Reading the HTTP API's answers."""

import json
from contextlib import asynccontextmanager


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def problem(response, status, code):
    assert response.headers["content-type"] == "application/problem+json"
    found = ok(response, status)
    assert (found["status"], found["code"]) == (status, code), found
    return found


@asynccontextmanager
async def following(api, intent, **headers):
    async def messages(response):
        id = None
        async for line in response.aiter_lines():
            if line.startswith("id: "):
                id = int(line[4:])
            elif line.startswith("data: "):
                yield id, json.loads(line[6:])

    async with api.stream("GET", f"/intents/{intent}/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield (stream := messages(response))
        await stream.aclose()
