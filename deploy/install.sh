#!/usr/bin/env bash
# Installs apufleet in /opt/apufleet as a systemd service. Run it again to upgrade or to change an
# option: whatever is not given stays as it is.
#
#   sudo deploy/install.sh --collector HOST --python VENV     an agent; it asks for a join token
#   sudo deploy/install.sh collector                          a collector
#
#   --collector HOST[:PORT]  with none, the agent only exports metrics
#   --token-file FILE        the join token; - is stdin. Also APUFLEET_TOKEN, or --token TOKEN
#   --python PATH            the interpreter or environment that has your torch
#   --llama-cpp DIR          the folder that has your llama-server, outside the homes
#   --name NAME              this host's name in the fleet
#   --device gpu|cpu         by default, the GPU if there is one
#   --containers             let the agent use Docker, which is as good as root
#   --from PATH              a wheel or a clone; by default, the clone that this script is in
#   --base-python PATH       the Python 3.11 or later that apufleet itself runs on
#
# Exits with 0, or 1 if the probe failed, 2 for wrong usage and 3 if a step could not be done.
set -Eeuo pipefail
umask 022
here=$(dirname "$(readlink -f "$0")")
prefix=/opt/apufleet units=/etc/systemd/system token_path=/etc/apufleet/join.token
role=agent from=$here/.. collector='' python='' name='' device='' base='' containers=''
llama_cpp='' token=${APUFLEET_TOKEN:-} token_file='' kept=() token_shows=''
unset "${!APUFLEET_@}"

die() { echo "Error: $2" >&2 && exit "$1"; }
trap 'die 3 "the step at line $LINENO of $0 failed"' ERR

while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    -h | --help) sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0" && exit ;;
    agent | collector) role=$1 kept+=("$1") && shift && continue ;;
    --containers) containers=yes kept+=("$1") && shift && continue ;;
    --collector | --token | --token-file | --python | --llama-cpp | --name | --device | --from | \
        --base-python)
        [[ -n ${2:-} && $2 != *[[:cntrl:]\"\\]* ]] || die 2 "$1 needs a value, with no quote in it" ;;
    *) die 2 "unknown argument ${1%%apf1.*}; see --help" ;;
    esac
    case $1 in
    --collector) collector=$2 ;;
    --token) token=$2 token_shows=yes && shift 2 && continue ;;
    --token-file) token_file=$2 ;;
    --python) python=$2 ;;
    --llama-cpp) llama_cpp=$(readlink -m "$2") ;;
    --name) name=$2 ;;
    --device) device=$2 ;;
    --from) from=$2 ;;
    --base-python) base=$2 ;;
    esac
    kept+=("$1" "$2") && shift 2
done
# Anyone can read a command line, so start again without it.
[[ -z $token_shows ]] || APUFLEET_TOKEN=$token exec bash "$0" "${kept[@]}"

service=apufleet-$role config=/etc/apufleet/$role.toml state=/var/lib/apufleet-$role
drop_ins=$units/$service.service.d probe_drop_in=/run/systemd/system/$service.service.d/probe.conf
[[ $role == agent || -z $collector$python$llama_cpp$name$device$containers$token_file ]] ||
    die 2 "a collector takes only --from and --base-python"
[[ $device =~ ^(|cpu|gpu(:[0-9]+)?)$ ]] || die 2 "--device is gpu or cpu"
[[ ! $llama_cpp =~ ^/(home|root|var/home)/ ]] ||
    die 2 "the service cannot see $llama_cpp; copy it below /opt, or run the agent as its owner"
[[ $from == *.whl && -f $from || -f $from/pyproject.toml ]] ||
    die 2 "$from is neither a wheel nor a clone of apufleet; give one with --from"
((EUID == 0)) || die 2 "run this as root"
[[ -d /run/systemd/system ]] || die 3 "systemd is not running on this machine"
[[ -z $containers ]] || getent group docker >/dev/null || die 3 "--containers needs Docker"
configured() { sed -n "s/^ *$1 *= *[\"'[]*\([^\"']*\).*/\1/p" "$config" 2>/dev/null | head -n 1 || true; }
# A credential is for one name, so the name must not follow the host's from boot to boot.
[[ $role == collector ]] || name=${name:-$(configured name)} name=${name:-$(uname -n)}
# The join token is deleted once it has served, so one that is still there has not.
[[ -e $state/credentials/$name && ! -e $token_path ]] && joined=yes || joined=''
if [[ -n $token_file ]]; then
    token=$(cat -- "$token_file") || die 2 "cannot read the token in $token_file"
elif [[ $role == agent && -n $collector$(configured 'collectors\?') && -z $token$joined ]]; then
    [[ -t 0 ]] || die 2 "give a join token, from 'apufleet tokens create', with --token-file"
    read -rsp "Join token: " token && echo
    [[ -n $token ]] || die 2 "no token was given"
fi
[[ -z $token || $token =~ ^[[:space:]]*apf1\.[0-9a-z.]{65,}[[:space:]]*$ ]] ||
    die 2 "that is not a whole token; one starts with apf1. and has no spaces"

install_program() {
    if ! "$prefix/bin/python" -I -m pip --version &>/dev/null; then
        for base in ${base:+"$base"} /usr/bin/python3{,.14,.13,.12,.11} ''; do
            [[ -n $base ]] || die 3 "apufleet needs Python 3.11 or later; name one with --base-python"
            ! "$base" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || break
        done
        closed=$("$base" -I "$here/systemd/expose_python.py" "$base")
        [[ -z $closed ]] || die 2 "$base is under $closed; --base-python must be open to every user"
        "$base" -I -m venv --clear "$prefix" || die 3 "cannot make $prefix; install python3-venv"
    fi
    # Always by its path, since the name apufleet on PyPI is not this project's.
    local pip=("$prefix/bin/python" -I -m pip install --quiet) source extras=''
    source=$(readlink -f "$from")
    [[ $role == agent && ! -e $units/apufleet-collector.service ]] || extras='[postgres]'
    echo "Installing $source in $prefix"
    # pip would keep another wheel of the same version.
    [[ -d $source ]] || "${pip[@]}" --no-deps --force-reinstall "$source"
    "${pip[@]}" "$source$extras"
    ln -sf "$prefix/bin/apufleet" "$prefix/bin/$service" /usr/local/bin/
}

# set_key KEY VALUE: in place of the config's line for it, whether or not that is commented out.
set_key() {
    [[ -n $2 ]] || return 0
    local text
    text=$("$prefix/bin/python" -I - "$config" "$1" "$2" <<'END'
import re, sys
path, key, value = sys.argv[1:]
top, *tables = re.split(r"(?m)^(?=\[)", open(path).read(), maxsplit=1)
line = f'{key} = "{value}"'
for start in (" *", "#"):
    top, found = re.subn(rf"(?m)^{start}{key} *= *(\[[^\]]*\]|.*)", lambda _: line, top, count=1)
    if found:
        break
print("" if found else f"{line}\n", top, *tables, sep="")
END
    )
    printf '%s\n' "$text" >"$config"
}

configure_agent() {
    if [[ -n $python ]]; then
        text=$("$prefix/bin/python" -I "$here/systemd/expose_python.py" "$python" "$service") ||
            die 2 "cannot use --python $python"
        printf '%s\n' "$text" >"$drop_ins/python.conf"
        set_key python "$(sed -n '1s/^# //p' "$drop_ins/python.conf")"
    fi
    install -m 644 "$here"/systemd/apufleet-background{.socket,@.service} "$units/"
    [[ -z $containers ]] || install -m 644 "$here/systemd/containers.conf" "$drop_ins/"
    set_key collector "$collector"
    set_key llama_cpp "$llama_cpp"
    set_key name "$name"
    set_key device "$device"
    if [[ -n $token ]]; then
        install -m 640 -g "$service" /dev/null "$token_path"
        printf '%s\n' "$token" >"$token_path"
        set_key token_file "$token_path"
    fi
    install -d -m 711 -o "$service" -g "$service" "$state"
    rm -f "$state"/probe.{log,status}
    grep -qE '^ *((python|llama.cpp|ollama|server) *=|\[runtimes)' "$config" || return 0
    # For this one start, the unit itself runs the probe: as its user, in its sandbox, and like a
    # worker without its capabilities. The hold keeps the fleet's jobs off meanwhile.
    trap 'rm -f "$probe_drop_in"; systemctl daemon-reload' EXIT
    mkdir -p "${probe_drop_in%/*}"
    cat >"$probe_drop_in" <<END
[Service]
TimeoutStartSec=20min
ExecStartPost=-/bin/sh -c 'setpriv --inh-caps=-all --ambient-caps=-all $prefix/bin/$service hold -- $prefix/bin/$service run probe >$state/probe.log 2>&1; echo \$\$? >$state/probe.status'
END
}

await_joining() {
    grep -qE '^ *collectors? *=' "$config" || return 0
    for ((tries = 0; tries < 300; tries++)); do
        if grep -qs '"connected":true' "$state/standing.json"; then
            rm -f "$token_path"
            echo "This host is connected to its collector." && return
        fi
        sleep 0.2
    done
    journalctl --unit "$service" --lines 10 --no-pager >&2 || true
    die 3 "the agent has not reached its collector in a minute, and goes on trying"
}

install_program
install -D -m 644 "$here/systemd/$service.sysusers" "/etc/sysusers.d/$service.conf"
systemd-sysusers "/etc/sysusers.d/$service.conf"
install -d /etc/apufleet "$drop_ins"
install -m 644 "$here/systemd/$service.service" "$units/"
# The collector's may come to hold a password.
[[ $role == agent ]] && mode=644 || mode=640
[[ -e $config ]] || install -m "$mode" -g "$service" "$here/systemd/$role.toml" "$config"
[[ $role == collector ]] || configure_agent

echo "Starting $service"
systemctl daemon-reload
systemctl enable --quiet "$service"
if ! systemctl restart "$service"; then
    journalctl --unit "$service" --lines 10 --no-pager >&2 || true
    die 3 "$service did not start"
fi
if [[ $role == collector ]]; then
    echo "The collector is running. For a join token: sudo apufleet tokens create" && exit
fi
await_joining
if [[ ! -e $probe_drop_in ]]; then
    echo "Nothing was tested, and no job can run: name your torch with --python, or --llama-cpp." && exit
fi
cat "$state/probe.log" || die 3 "the service did not run the probe"
case $(<"$state/probe.status") in
0) echo "The probe passed inside $service." ;;
1) die 1 "the probe failed inside $service; see 'apufleet-agent doctor --config $config'" ;;
*) die 3 "the probe could not test inside $service; see above" ;;
esac
