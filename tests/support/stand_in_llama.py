"""Stand-ins for the builds of llama.cpp that cannot be had or run here."""

import json
import os
import subprocess

from apufleet_checks.llm.llama_cpp import LlamaCpp
from tests.support.programs import program

RADEON = "Radeon 8060S Graphics (RADV GFX1151)"
# With the flags and fields of builds from 10246 on. `rate` is in tokens a second.
_BENCH = """\
#!/bin/sh
flash=1 log='load_tensors: Vulkan0 model buffer size = 3577.56 MiB' rate=50 load='"none"'
{changes}
while [ $# -gt 0 ]; do
    case $1 in
        --help) cat <<END; exit;;
  -p, --n-prompt <n>
  -n, --n-gen <n>
  -ngl, --n-gpu-layers <n>
  -fa, --flash-attn <on|off|auto>
  -dev, --device <dev0/dev1/...>
  -lm, --load-mode <auto|none|mmap|mlock|mmap+mlock|dio>
END
        -p) prompt=$2;; -n) generate=$2;; -r) repeats=$2;; -dev) device=${{device:-$2}};;
        -fa) [ "$2" = on ] || flash=0;; -lm) [ "$2" = none ] || load='"auto"';;
        -v|--progress) shift; continue;; -m|-o|-ngl) ;;
        *) echo "error: invalid parameter for argument: $1" >&2; exit 1
    esac
    shift 2
done
echo "$log" >&2
[ -z "$status" ] || exit "$status"
time=$(((prompt + generate) * 1000000000 / rate))
samples=$(seq -s, $time $((time + repeats - 1)))
echo 'a line from a library'
echo '{{"n_prompt": '$prompt', "n_gen": '$generate', "devices": "'$device'",' \\
    '"flash_attn": '$flash', "load_mode": '$load', "samples_ns": ['$samples']}}'
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def newer_build(folder, changes="", gpu=RADEON):
    """A folder whose llama-bench does no work. `changes` set its shell variables."""
    listed = f"  Vulkan0: {gpu} (65536 MiB, 65000 MiB free)"
    script(folder / "llama-server", f"#!/bin/sh\necho '{listed}'\n")
    script(folder / "llama-bench", _BENCH.format(changes=changes))
    return folder


def shared_object(path, *needs, text=""):
    """A file that holds `text` and links to the libraries in `needs`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    links = [word for each in needs for word in (each, f"-Wl,-rpath,{each.parent}")]
    command = [program("gcc"), "-shared", "-nostdlib", "-x", "c", "-", "-x", "none", "-o", path]
    command += [f"-Wl,-soname,{path.name},--no-as-needed", *links]
    subprocess.run(command, input=f"char text[] = {json.dumps(text)};".encode(), check=True)
    return path


def target(directory, folder, *, env=None, launcher=(), model=""):
    """A build as a worker has it, with `directory` for its cache and its home."""
    (cache := directory / "cache").mkdir(parents=True, exist_ok=True)
    build = LlamaCpp(
        {
            "folder": str(folder),
            "launcher": list(map(str, launcher)),
            "env": {"HOME": str(directory), **{k: str(v) for k, v in (env or {}).items()}},
            "model": str(model),
            "scratch": str(cache / os.urandom(4).hex()),
            "any_user": False,
            "build": "",
        }
    )
    build.use_cache(cache, 1 << 30)
    return build
