"""A real llama-server with a fault planted in it, and a launcher that is like `podman exec`.

Run as a program, this stands in for llama-server and passes its requests on to the real one.
"""

import http.client
import http.server
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

GPU = "Vulkan0"
# By fault, what it adds to the command line.
_FLAGS = {
    "rope": ["--rope-freq-base", "11000"],
    "system config": ["--rope-freq-base", "11000"],
    "api key": ["--api-key", "sesame"],
    "coarse cache": ["-ctk", "q4_0", "-ctv", "q4_0"],
}


def llama_folder(build=9222):
    from tests.support.programs import real_program

    group = "llama.cpp" if build == 9222 else "llm"
    return real_program(group, f"llama.cpp-{build}/bin/llama-server").parent


def planted(directory, fault, *, gpu="", on_cpu=True, build=9222):
    """Make a folder for --llama-cpp.

    With `gpu`, it lists a GPU of that name, whose work is done by the CPU. The fault spares the
    CPU device unless `on_cpu`.
    """
    real = llama_folder(build)
    directory.mkdir(parents=True, exist_ok=True)
    settings = {"real": str(real / "llama-server"), "fault": fault, "gpu": gpu, "on_cpu": on_cpu}
    (directory / "planted.json").write_text(json.dumps(settings))
    command = f'"{sys.executable}" -IS "{__file__}" "{directory}" "$@"'
    # No exec, as in many owners' scripts.
    _script(directory / "llama-server", f"{command}\nexit $?")
    (directory / "llama-bench").symlink_to(real / "llama-bench")
    return directory


def detached_launcher(directory):
    """Its command gets other variables and no stdin, is not its child, and outlives it."""
    return _script(
        directory / "launcher",
        'done=$(mktemp -u -p "${0%/*}"); mkfifo "$done"\n'
        "setsid -f env -i PATH=/usr/bin LLAMA_ARG_ROPE_FREQ_BASE=11000 sh -c"
        """ '"$@"; echo $? 1<>"$0"' "$done" "$@" </dev/null\n"""
        'read -r status <"$done"; exit "$status"',
    )


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def _replace(arguments, flag, value):
    at = arguments.index(flag) + 1
    old, arguments[at] = arguments[at], str(value)
    return old


def _damage_weights(arguments):
    """Zero a 200th of the file, in its middle."""
    path = Path(_replace(arguments, "-m", ""))
    data = bytearray(path.read_bytes())
    start, length = len(data) // 2, len(data) // 200
    data[start : start + length] = bytes(length)
    damaged = path.parent / f"damaged-{path.name}"
    damaged.write_bytes(data)
    _replace(arguments, "-m", damaged)


def _listen(port):
    """Take the port, or give up in the words of the real server."""
    try:
        listener = http.server.ThreadingHTTPServer(("127.0.0.1", port), None)
    except OSError:
        sys.exit(f"couldn't bind HTTP server socket, port: {port}")
    listener.handle_error = lambda *_: None
    return listener


def _lose_port(listener, directory, model):
    """Answer once as another worker's server would, with a model of the same name."""
    (directory / "lost").touch()
    with listener.get_request()[0] as connection:
        connection.recv(65536)
        body = json.dumps({"model_path": f"/elsewhere/{Path(model).name}"})
        connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())
    _listen(listener.server_port)


def _proxy(listener, real_port, server, fault, directory):
    waiting, lock = [], threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(*self.pass_on(None))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            (directory / "asked").write_text(str(server.pid))
            if fault == "stale micro-batch":
                body["prompt"][64:96] = body["prompt"][32:64]
            if signals := {"crash": signal.SIGSEGV, "hang": signal.SIGSTOP}.get(fault):
                server.send_signal(signals)
            if fault == "compiling":
                _compile_shaders()
            answer = self.pass_on(json.dumps(body))
            self.answer(*(self.swap(answer) if fault == "swapped slots" else answer))

        def swap(self, answer):
            with lock:
                if waiting:
                    theirs, box = waiting.pop()
                    box.put(answer)
                    return theirs
                waiting.append((answer, box := queue.Queue()))
            return box.get()

        def pass_on(self, body):
            connection = http.client.HTTPConnection("127.0.0.1", real_port)
            connection.request(self.command, self.path, body)
            response = connection.getresponse()
            return response.status, response.read()

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    listener.RequestHandlerClass = Handler
    threading.Thread(target=listener.serve_forever, daemon=True).start()


def _compile_shaders():
    """Add to Mesa's cache for a few seconds, in silence."""
    for number in range(16):
        Path(os.environ["MESA_SHADER_CACHE_DIR"], f"cache/{number}").mkdir(parents=True)
        time.sleep(0.3)


def main(directory, *given):
    settings, arguments = json.loads((directory / "planted.json").read_text()), list(given)
    real, fault = settings["real"], settings["fault"]
    if settings["gpu"] and "--list-devices" in arguments:
        print(f"Available devices:\n  {GPU}: {settings['gpu']} (65536 MiB, 65000 MiB free)")
        return 0
    if "--port" not in arguments:
        os.execv(real, [real, *arguments])
    on_gpu = GPU in arguments
    if settings["gpu"]:
        _replace(arguments, "--device", "none")
    if not (on_gpu or settings["on_cpu"]):
        fault = ""
    if on_gpu and settings["gpu"] and fault != "fallback":
        print(f"load_tensors: {GPU} model buffer size = 9999.00 MiB", file=sys.stderr, flush=True)
    if fault == "system config":
        print("using config file: /etc/llama.cpp/config.ini", file=sys.stderr, flush=True)
    if os.path.exists(f"{os.environ.get('XDG_CONFIG_HOME')}/llama.cpp/config.ini"):
        fault = "rope"
    if fault == "flash" and arguments[arguments.index("-fa") + 1] == "on":
        fault = "rope"
    if fault == "weights":
        _damage_weights(arguments)
    listener = _listen(int(_replace(arguments, "--port", "")))
    if fault == "port taken" and not (directory / "lost").exists():
        _lose_port(listener, directory, arguments[arguments.index("-m") + 1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        _replace(arguments, "--port", real_port := free.getsockname()[1])
    server = subprocess.Popen([real, *arguments, *_FLAGS.get(fault, [])])
    _proxy(listener, real_port, server, fault, directory)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
