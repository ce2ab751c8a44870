"""The real Claude Code and Claude Agent SDK, as copies that the tests install, and a scripted model for them.

They run with an environment and a home folder of their own, and know of no server but the scripted one.
"""

import fcntl
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import platformdirs
import pytest

from tests.support.programs import program

CLAUDE_CODE, AGENT_SDK = "2.1.358", "0.2.205"


def _installed(name, command):
    cache = Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute()
    (root := cache / name).mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (whole := root / "fetched").exists():
            done = subprocess.run(command(root), capture_output=True, text=True, cwd=root)
            if done.returncode:
                give_up = pytest.fail if "CI" in os.environ else pytest.skip
                give_up(f"{name} could not be installed: {done.stderr[-500:]}")
            whole.touch()
    return root


def claude_code():
    """The full path of the program."""
    npm, package = Path(program("npm", "nodejs")), f"@anthropic-ai/claude-code@{CLAUDE_CODE}"
    path = f"PATH={npm.parent}{os.pathsep}{os.environ['PATH']}"
    options = "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"
    root = _installed(
        f"claude-code-{CLAUDE_CODE}",
        lambda root: ["env", path, npm, "install", "--prefix", root, *options, package],
    )
    return str(min(root.glob("node_modules/@anthropic-ai/claude-code-*/claude")))


def agent_sdk():
    """The folder to put on PYTHONPATH. What the package depends on is among this project's dependencies."""
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target"
    root = _installed(
        f"claude-agent-sdk-{AGENT_SDK}", lambda root: [*pip, root / "lib", f"claude-agent-sdk=={AGENT_SDK}"]
    )
    return str(root / "lib")


def environment(home, model):
    """All that the program is given."""
    Path(home).mkdir(exist_ok=True)
    return {
        "PATH": "/usr/bin:/bin",
        "HOME": str(home),
        "TMPDIR": str(home),
        "SHELL": "/bin/bash",
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": "made-up",
        # Any other request ends there too, and is refused.
        "HTTPS_PROXY": model.url,
        "NO_PROXY": "127.0.0.1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }


def bash(command, **more):
    return "Bash", {"command": command, **more}


class ScriptedModel:
    """Anthropic's Messages API. `scripts` has, for words in a conversation's prompt, the model's responses.

    A response is a call, a list of calls, or a function that gives either. After the last, it says "done".
    """

    def __init__(self, scripts):
        self.scripts = scripts
        # By script: the messages of its latest request.
        self.messages = {}
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                body = "".join(
                    f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
                    for event in _events(model._respond(request))
                ).encode()
                self.send_response(200)
                self.send_header("content-type", "text/event-stream")
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # A program that is stopped hangs up.
        self._server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def results(self, script):
        """What the model was last sent as the result of each of its calls, in order."""
        blocks = (
            block
            for message in self.messages[script]
            if isinstance(message["content"], list)
            for block in message["content"]
        )
        return [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]

    def _respond(self, request):
        messages = request.get("messages", [])
        script = next((words for words in self.scripts if words in json.dumps(messages[:1])), None)
        if script is None or not request.get("tools"):
            return []
        self.messages[script] = messages
        turn = sum(message["role"] == "assistant" for message in messages)
        response = self.scripts[script][turn] if turn < len(self.scripts[script]) else []
        response = response() if callable(response) else response
        calls = response if isinstance(response, list) else [response]
        number = list(self.scripts).index(script)
        return [(f"toolu_{number}_{turn}_{index}", *call) for index, call in enumerate(calls)]


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _events(calls):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{os.urandom(8).hex()}", "type": "message", "role": "assistant", "content": []}
    yield {"type": "message_start", "message": message | {"model": "scripted", "usage": usage}}
    blocks = [
        (
            {"type": "tool_use", "id": id, "name": name, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(arguments)},
        )
        for id, name, arguments in calls
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": "done"})]
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}
