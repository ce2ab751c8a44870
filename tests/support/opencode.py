"""The real opencode, as a copy that the tests install, and a scripted model for it.

It runs with an environment and a home folder of its own, and knows of no server but the scripted one.
"""

import asyncio
import json

import httpx

from rescind_controlplane.devtools.local.servers import free_port
from tests.support.commands import Job
from tests.support.harness import PATIENCE
from tests.support.http_fakes import Fake
from tests.support.programs import from_npm

VERSION = "1.19.5"
_OFF = [
    "AUTOUPDATE",
    "MODELS_FETCH",
    "LSP_DOWNLOAD",
    "DEFAULT_PLUGINS",
    "CLAUDE_CODE",
    "EXTERNAL_SKILLS",
    "FFF",
]


def installed():
    return from_npm("opencode", "opencode", VERSION)


class Model(Fake):
    """Speaks OpenAI's chat completions. `scripts` has the steps for each prompt.

    A step is a list of (tool, arguments), or an async function that returns one.
    """

    def __init__(self):
        super().__init__()
        self.scripts, self.requests, self._loop = {}, {}, asyncio.get_running_loop()

    def respond(self, request):
        if request.path != "/v1/chat/completions":
            return 404, {}
        body = json.loads(request.body)
        asked = json.dumps(next(it["content"] for it in body["messages"] if it["role"] == "user"))
        prompt = next((it for it in self.scripts if it in asked), None)
        self.requests.setdefault(prompt, []).append(body["messages"])
        steps = self.scripts.get(prompt, [])[sum(it["role"] == "assistant" for it in body["messages"]) :]
        if callable(step := steps[0] if steps else []):
            step = asyncio.run_coroutine_threadsafe(step(), self._loop).result(PATIENCE)
        # Ids repeat from one response to the next, as they do with some model servers.
        calls = [
            {"index": n, "id": f"call_{n}", "function": {"name": tool, "arguments": json.dumps(arguments)}}
            for n, (tool, arguments) in enumerate(step)
        ]
        choices = [
            {"index": 0, "delta": {"tool_calls": calls} if calls else {"content": "Finished."}},
            {"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"},
        ]
        events = [*(json.dumps({"choices": [it]}) for it in choices), "[DONE]"]
        stream = "".join(f"data: {it}\n\n" for it in events)
        return 200, stream.encode(), {"Content-Type": "text/event-stream"}

    def results(self, prompt):
        """What the model has been given as the results of its calls."""
        return [it["content"] for it in self.requests[prompt][-1] if it["role"] == "tool"]


def environment(home, model, **settings):
    """All that the program is given. What it tries to fetch is asked of the scripted model, in vain."""
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{model.url}/v1", "apiKey": "made-up"},
        "models": {"model": {"tool_call": True}},
    }
    config = {
        "provider": {"scripted": provider},
        "enabled_providers": ["scripted"],
        "model": "scripted/model",
        "agent": {"title": {"disable": True}},
        "share": "disabled",
        **dict.fromkeys(["autoupdate", "snapshot", "lsp", "formatter"], False),
    }
    (home / "bin").mkdir(parents=True, exist_ok=True)
    # It would try to download ripgrep, which no test needs.
    (home / "bin/rg").write_text("#!/bin/sh\n")
    (home / "bin/rg").chmod(0o755)
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": f"{home}/bin:/usr/bin:/bin",
        "SHELL": "/bin/sh",
        "OPENCODE_CONFIG_CONTENT": json.dumps(config | settings),
        "OPENCODE_TEST_MANAGED_CONFIG_DIR": str(home / "managed"),
        "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER": "1",
        "NO_PROXY": "127.0.0.1",
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "npm_config_registry"], model.url),
        **{f"OPENCODE_DISABLE_{it}": "1" for it in _OFF},
    }


class Server:
    """`opencode serve`, whose API is what its terminal interface uses. One start serves many prompts."""

    def __init__(self, world, model, project, env, before=()):
        self._world, self._model, port = world, model, free_port()
        command = [*before, installed(), "serve", "--hostname", "127.0.0.1", "--port", str(port)]
        self.job = Job(world, command, cwd=project, env=env)
        self.api = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=3 * PATIENCE, trust_env=False, verify=False
        )

    async def listening(self):
        self._world.push_async_callback(self.api.aclose)
        while "listening" not in await self.job.line():
            pass
        return self

    async def begin(self, *steps, route="prompt_async", **where):
        """Give the session in which the model takes these steps."""
        session = (await self.api.post("/session", json={}, params=where)).json()["id"]
        self._model.scripts[session] = steps
        prompt = {"parts": [{"type": "text", "text": session}]}
        (await self.api.post(f"/session/{session}/{route}", json=prompt, params=where)).raise_for_status()
        return session

    async def play(self, *steps, **where):
        """Give what the model was told of each call."""
        return self._model.results(await self.begin(*steps, route="message", **where))
