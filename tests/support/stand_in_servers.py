"""Small stand-ins for what real model servers cannot be made to show on a CPU, or in CI."""

import contextlib
import http.client
import http.server
import json
import re
import threading
import time

from apufleet_checks.llm import judge, texts
from apufleet_checks.llm.models import MODELS, TOKENS


class StandIn(http.server.ThreadingHTTPServer):
    """Serves while it is entered. `fault` may be changed at any time."""

    request_queue_size = 32

    def __init__(self, fault="", token=""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault, self.token = fault, token
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Each request, as its path and its body.
        self.asked = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def bodies(self, path):
        return [body for asked, body in self.asked if asked.startswith(path)]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(body) if body.startswith(b"{") else None
        self.server.asked.append((self.path, body))
        given = self.headers.get("Authorization", "")
        if self.server.token and given != f"Bearer {self.server.token}":
            status, answer = 401, {"error": f"bad key: {given}"}
        else:
            status, answer = self.server.answer(self.path, body) or (404, {})
        if status:
            self.send_response(status)
            self.end_headers()
            if isinstance(answer, dict):
                self.wfile.write(json.dumps(answer).encode())
            for event in () if isinstance(answer, dict) else answer:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class LikeVllm(StandIn):
    """Echoes, and gives no timings. With `running`, it is llama-swap with those models loaded."""

    running = None
    TOKEN_SECONDS = 0.02

    def answer(self, path, body):
        if path == "/running" and self.running is not None:
            return 200, {"running": [{"model": name, "state": "ready"} for name in self.running]}
        if path == "/v1/models":
            return 200, {"data": [{"id": "chat", "owned_by": "vllm", "max_model_len": 4096}]}
        if path == "/version":
            return 200, {"version": "0.11.0"}
        return self._complete(body) if path == "/v1/completions" else None

    def _complete(self, body):
        if body["prompt"] == "a user's":
            self.closing.wait()
        if self.fault == "crash":
            return 0, None
        if body.get("stream"):
            return 200, self._stream(body)
        first = self.bodies("/v1/completions")[0] if self.fault == "swapped" else body
        text = "".join(re.findall(r"\d+", first["prompt"])[:1]) * (self.fault != "no echo")
        top = {"a": None if self.fault == "nan" else -0.5, "b": -2}
        given = {"tokens": ["a"], "token_logprobs": [top["a"]], "top_logprobs": [top]}
        return 200, {"choices": [{"text": f" {text}", "logprobs": given}]}

    def _stream(self, body):
        for _ in range(body["max_tokens"]):
            time.sleep(self.TOKEN_SECONDS)
            yield {"choices": [{"text": "a"}]}
        counts = {
            "prompt_tokens": len(body["prompt"]) // 2,
            "completion_tokens": body["max_tokens"],
        }
        if self.fault == "cached":
            counts["prompt_tokens_details"] = {"cached_tokens": counts["prompt_tokens"] - 1}
        yield {"choices": [], "usage": counts}


class LikeOllama(StandIn):
    """Has a GPU, and answers from the references. A fault is the GPU's, unless `everywhere`."""

    everywhere = False
    most_loaded = 3
    tokens_a_second = 100

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.blobs, self.stored, self.loaded = set(), {}, {}

    def answer(self, path, body):
        name = body and body.get("model")
        if path.startswith("/api/blobs/"):
            self.blobs.add(path.rpartition("/")[2])
        elif path == "/api/create":
            (self.stored[name],) = body["files"].values()
        elif path == "/api/delete":
            self.blobs.discard(self.stored.pop(name))
        elif path == "/api/generate":
            return self._generate(name, body)
        return 200, {
            "/api/version": {"version": "0.24.0"},
            "/api/tags": {"models": [{"name": each} for each in list(self.stored)]},
            "/api/ps": {"models": list(self.loaded.values())},
        }.get(path, {})

    def load(self, name, context, on_gpu=True):
        if name not in self.loaded and len(self.loaded) >= self.most_loaded:
            self.loaded.popitem()
        self.loaded[name] = {
            "name": name,
            "size": 100,
            "size_vram": 100 * on_gpu,
            "context_length": context,
            "expires_at": "2319-04-07T12:16:15.112048799Z",
        }

    def _generate(self, name, body):
        if body.get("keep_alive") == 0:
            self.loaded.pop(name, None)
            return 200, {}
        falls_back = self.fault == "fallback" and "prompt" in body
        on_gpu = body["options"].get("num_gpu") != 0 and not falls_back
        self.load(name, body["options"]["num_ctx"], on_gpu)
        fault = self.fault if on_gpu or self.everywhere else ""
        if "prompt" not in body:
            return 200, {}
        if fault == "hang":
            self.closing.wait()
        if fault == "crash":
            return 500, {"error": "llama runner process has terminated: ROCm error"}
        if "logprobs" not in body:
            count = body["options"]["num_predict"]
            return 200, {"eval_count": count, "eval_duration": count * 1e9 / self.tokens_a_second}
        known = texts.texts(MODELS[name.removeprefix("apufleet-").partition(":")[0]])
        (index,) = (
            n for n, each in enumerate(known) if body["prompt"].startswith(each.prompt_text)
        )
        place = len(body["prompt"]) - len(known[index].prompt)
        row = known[index - (fault == "swapped")].expected[place]
        top = sorted(zip(row, TOKENS, strict=True), reverse=True)[: judge.TOP]
        scale = 1.2 if fault == "wrong" else 1
        tops = [{"token": token, "logprob": value * scale} for value, token in top]
        return 200, {"response": top[0][1], "logprobs": [{"top_logprobs": tops}]}


@contextlib.contextmanager
def asking(url, path, body):
    """Keep a user's request open."""
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        yield connection
