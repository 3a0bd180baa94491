"""Lists the files that a build of llama.cpp would load, from where its programs run.

That place may have no Python, so a shell script looks. It runs neither the programs nor a driver.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from apufleet_checks.cases import Untestable
from apufleet_checks.variables import LLAMA_PREFIXES

# Each line of its output is a kind and its fields, with tabs between them.
_SCRIPT = r"""
folder=$1 known=$2 prefixes=$3; shift 3
nl='
'
tab=$(printf '\t') seen=$nl wrapped= loader=
IFS=$nl
set -f
export LC_ALL=C TZ=UTC
say() { printf '%s\t' "$@"; echo; }
fail() { say problem "$1"; exit 0; }
has() { command -v "$1" >/dev/null; }
split() { (IFS=:; for part in $1; do [ -z "$part" ] || printf '%s\n' "$part"; done); }
# matching FOLDER PATTERN
matching() {
    (set +f; for file in "$1"/$2; do [ ! -e "$file" ] || printf '%s\n' "$file"; done)
}
# The paths that were compiled into a small library.
paths_in() { has grep && tr '\0' '\n' <"$1" | grep -axE "/[-[:alnum:]_.+/]*$2"; }

digest() { sum=$(sha256sum <"$1") && echo "${sum%% *}"; }
version() {
    mesa='Mesa [0-9]+\.[0-9]+\.[0-9]+[-+~.[:alnum:]]*( \(git-[0-9a-f]+\))?'
    found=$(grep -aoE -m1 "$mesa|20[0-9]{2}\.Q[1-4]\.[0-9]+" "$1")
    case $? in 0) echo "${found%%"$nl"*}";; 1) digest "$1";; *) return 1;; esac
}
# describe ROLE FILE READER: what the reader says of it, unless that is known already.
describe() {
    real=$(readlink -f "$2") && stamp=$(stat -c '%s %y %z' "$real") || fail "cannot read $2"
    case $seen in *"$nl$real$nl"*) return 1;; esac
    seen=$seen$real$nl key="$3 $stamp $real" value=
    case $known in *"$nl$key$nl"*) ;; *)
        value=$($3 "$real") || fail "cannot read $2"
        [ "$stamp" = "$(stat -c '%s %y %z' "$real")" ] || fail "$2 is being written"
    esac
    say file "$1" "$2" "$real" "$key" "$value"
}

# Sets $linked to the libraries of a file, and $absent to those that are not found.
links() {
    linked= absent= path=$LD_LIBRARY_PATH
    has ldd || return 0
    # A wrapper is often there to point at these.
    [ -z "$wrapped" ] || path=${path:+$path:}$home:$home/../lib:$home/../lib64
    listed=$(LD_LIBRARY_PATH=$path ldd "$1" 2>&1)
    case $?:$listed in
        0:?*|[0-9]:*"=>"*|127:*"=>"*|?:*"dynamic "[ep]*) ;;
        *) fail "ldd failed on $1: ${listed%%"$nl"*}"
    esac
    for line in $listed; do
        line=${line#"$tab"}
        case $line in
            *"=> not found"*) absent="$absent ${line%% *}";;
            "Error loading shared library "*) line=${line#*library }; absent="$absent ${line%%:*}";;
            *" (0x"*) line=${line#*=> }; linked=$linked${line% (0x*}$nl;;
        esac
    done
}
take_linked() {
    for library in $linked; do
        case ${library##*/} in
            libggml.so*) describe library "$library" digest && registry=$library;;
            libllama*|libggml*|libmtmd*) describe library "$library" digest;;
            libamdhip64*|libhsa-runtime64*) describe rocm "$library" digest && release "$real";;
            libvulkan.so*) loader=$library;;
            libcudart.so*) say uses cuda;;
        esac
    done
}
release() {
    prefix=${1%/*/*} dated= filed=
    file=$prefix/share/therock/therock_manifest.json
    say watch "$file" "$prefix/.info/version"
    [ ! -f "$file" ] || dated=$(grep -o -m1 '"rocm_package_version": *"[^"]*' "$file")
    [ ! -f "$prefix/.info/version" ] || read -r filed <"$prefix/.info/version"
    wheel=$(matching "${prefix%/*}" 'rocm_sdk_core-*.dist-info')
    case $prefix in */_rocm_sdk_*) ;; *) wheel=;; esac
    say release "$1" "${wheel##*/}" "$filed" "$dated"
}

# Sets $target to the program that a wrapper script names.
unwrap() {
    has grep || return 1
    for word in $(grep -v '^ *#' "$1" | grep -oE "[^ \"'=)}]*$2[^ \"';)}]*"); do
        rest=/${word#*/}
        for target in "$word" "${1%/*}$rest" "$HOME$rest" "$(command -v "$word")"; do
            case $target in /*) ;; *) continue;; esac
            case $seen in *"$nl$(readlink -f "$target")$nl"*) continue;; esac
            [ -f "$target" ] && [ -x "$target" ] && return
        done
    done
    return 1
}
program() {
    target=$folder/$1
    # A script begins with "#!".
    while start=$(od -An -tx1 -N2 "$target") || fail "cannot read $target"; do
        [ "$start" = ' 23 21' ] || break
        describe wrapper "$target" digest || return
        wrapped=1
        unwrap "$real" "$1" || return
    done
    describe "$1" "$target" digest || return
    home=${real%/*}
    say watch "$home"
    links "$real"
    [ -z "$absent" ] || [ -n "$wrapped" ] || [ "$1" = llama-bench ] ||
        fail "$target cannot start, for want of$absent"
    has ldd || for place in "$home" "$home/../lib" "$home/../lib64"; do
        for name in llama ggml mtmd; do linked=$linked$(matching "$place" "lib$name*.so")$nl; done
    done
    take_linked
    back_ends
}
# The back ends that ggml loads as it starts. It passes over one that lacks a library.
back_ends() {
    for place in "$home" $([ -z "$registry" ] || paths_in "$registry"); do
        say watch "$place"
        for module in $(matching "$place" 'libggml-*.so'); do back_end "$module"; done
    done
    [ ! -f "$GGML_BACKEND_PATH" ] || back_end "$GGML_BACKEND_PATH"
}
back_end() {
    describe library "$1" digest || return
    case ${1##*/} in libggml-cpu*) return;; esac
    links "$1"
    if [ -n "$absent" ]; then say unloadable "$1" "$absent"; else take_linked; fi
}

# The Vulkan loader's folders, as in its LoaderDriverInterface.md.
vulkan_folders() {
    split "${XDG_CONFIG_HOME:-$HOME/.config}:${XDG_CONFIG_DIRS:-/etc/xdg}:/etc"
    split "${XDG_DATA_HOME:-$HOME/.local/share}:${XDG_DATA_DIRS:-/usr/local/share:/usr/share}"
    [ -z "$loader" ] || paths_in "$loader" '/(share|etc)'
}
library_folders() {
    split "$LD_LIBRARY_PATH:${loader%/*}"
    PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null | grep -F "$1 (" | while read -r line; do
        line=${line#*=> }; echo "${line%/*}"
    done
    split /usr/lib64:/usr/lib/x86_64-linux-gnu:/usr/lib
}
driver() {
    say watch "$1"
    name=$(grep -oE -m1 '"library_path" *: *"[^"]*' "$1")
    [ $? -le 1 ] || fail "cannot read $1"
    name=${name##*\"}
    case $name in
        /*) files=$name;;
        */*) files=${1%/*}/$name;;
        *) files=$(for place in $(library_folders "$name"); do echo "$place/$name"; done)
    esac
    for file in $files; do
        say watch "$file"
        [ -f "$file" ] && [ -r "$file" ] || continue
        start=$(od -An -tx1 -N5 "$file") || fail "cannot read $file"
        # Only a 64-bit ELF file can be loaded.
        [ "$start" = ' 7f 45 4c 46 02' ] || continue
        case $name in *radeon*|*amdvlk*|*lvp*) describe driver "$file" version;; esac
        say manifest "$1" "$file"
        return
    done
}
vulkan() {
    say uses vulkan
    has grep || return
    places=$(split "$VK_ADD_DRIVER_FILES")
    for place in $(vulkan_folders); do
        places=$places$nl$place/vulkan/icd.d
        say watch "$place/vulkan/implicit_layer.d"
        [ -z "$(matching "$place/vulkan/implicit_layer.d" 'amd_*icd*64.json')" ] || say amd-layer
    done
    named=${VK_DRIVER_FILES:-$VK_ICD_FILENAMES}
    [ -z "$named" ] || places=$(split "$named")
    for place in $places; do
        say watch "$place"
        [ ! -d "$place" ] || place=$(matching "$place" '*.json')
        for each in $place; do [ ! -f "$each" ] || [ ! -r "$each" ] || driver "$each"; done
    done
}

server=$folder/llama-server registry=
denied="cannot run $server: Permission denied"
case $(ls "$server" 2>&1) in *"Permission denied") fail "$denied";; esac
[ -d "$folder" ] || fail "there is no folder $folder"
[ -f "$server" ] || fail "there is no llama-server in $folder"
[ -x "$server" ] || fail "$denied"
for node; do
    if [ ! -e "$node" ]; then say node "$node" absent
    elif [ -r "$node" ] && [ -w "$node" ]; then say node "$node" open
    else say node "$node" "$(stat -L -c '(mode %04a, owner %U, group %G)' "$node")" "$(id)"; fi
done
for line in $(env); do
    for prefix in $prefixes; do case $line in "$prefix"*) say variable "$line";; esac; done
done
say watch "$folder" "$server" "$folder/llama-bench" /etc/ld.so.cache $(split "$LD_LIBRARY_PATH")
has grep || say lacks grep
has ldd || say lacks ldd
for tool in env od readlink sha256sum stat tr; do
    has $tool || { say lacks $tool; say end; exit 0; }
done
program llama-server
[ ! -f "$folder/llama-bench" ] || program llama-bench
has ldd || case $seen in *libggml-vulkan*) vulkan;; esac
[ -z "$loader" ] || vulkan
say end
"""
_MEMORY = "files.json"


class File(NamedTuple):
    # "llama-server", "llama-bench", "wrapper", "library", "rocm" or "driver".
    role: str
    # As it was found, and with no links.
    path: str
    real: str
    # Its SHA-256. For a driver that has a version in it, that.
    value: str


class Listing(NamedTuple):
    files: Sequence[File]
    lines: Sequence[Sequence[str]]

    def having(self, *roles: str) -> list[File]:
        return [file for file in self.files if file.role in roles]

    def said(self, kind: str) -> list[Sequence[str]]:
        return [line[1:] for line in self.lines if line[0] == kind]


def read(
    run: Callable[[Sequence[str]], str], folder: str, cache: Path | None, nodes: Sequence[str] = ()
) -> Listing:
    """`run` gives a command's output. Raise Untestable rather than return part of a listing.

    Only files that have changed since the last time are read. `nodes` are tested for access.
    """
    known = _recall(cache)
    keys, prefixes = "\n".join(["", *known, ""]), "\n".join(LLAMA_PREFIXES)
    out = run(["/bin/sh", "-c", _SCRIPT, "sh", folder, keys, prefixes, *nodes])
    listing = Listing([], [line.removesuffix("\t").split("\t") for line in out.split("\n")])
    if problems := listing.said("problem"):
        raise Untestable(" ".join(problems[0]))
    if not listing.said("end"):
        raise Untestable(f"the listing of {folder} was cut short")
    files = dict(_files(listing, known))
    if (values := {key: file.value for key, file in files.items()}) != known:
        _remember(cache, values)
    return listing._replace(files=list(files.values()))


def _files(listing: Listing, known: dict[str, str]) -> Iterator[tuple[str, File]]:
    try:
        for role, path, real, key, value in listing.said("file"):
            yield key, File(role, path, real, value or known[key])
    except (ValueError, KeyError):
        raise Untestable("the listing of llama.cpp's files cannot be read") from None


def _recall(cache: Path | None) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if cache:
            found = json.loads((cache / _MEMORY).read_bytes())
            return {key: value for key, value in found.items() if value and isinstance(value, str)}
    return {}


def _remember(cache: Path | None, values: dict[str, str]) -> None:
    if not cache:
        return
    # A container may write in the cache, so no name that it could have made a link of is used.
    with contextlib.suppress(OSError):
        with open(draft := cache / f"{_MEMORY}.{os.urandom(8).hex()}", "x") as file:
            json.dump(values, file)
        draft.replace(cache / _MEMORY)
