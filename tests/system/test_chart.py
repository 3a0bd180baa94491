"""The chart, against a Kubernetes API server that has no nodes, in a network of its own."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.manual import block_with
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_for
from tests.system import cache
from tests.system.machine import PATH, shell, unshare

SERVERS = """
ip link set lo up
openssl genrsa -out accounts.key 2048
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
kubectl config set-cluster test --server=https://127.0.0.1:6443 \
    --certificate-authority=certs/apiserver.crt --tls-server-name=kubernetes
kubectl config set-credentials admin --token="$token"
kubectl config set-context test --cluster=test --user=admin
kubectl config use-context test
etcd --data-dir=etcd --unsafe-no-fsync &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 \
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=https://localhost --service-cluster-ip-range=10.96.0.0/24
"""
LEAST = "--set collector.image=c,agent.image=a,collector.database.secret=database"
CHART = "deploy/helm/apufleet"


@pytest.fixture(scope="module")
def cluster():
    """Runs a script as the cluster's admin."""
    prefix = unshare("--net")
    for name in ("ip", "openssl"):
        program(name)
    programs = cache.kubernetes()
    with tempfile.TemporaryDirectory(prefix="apufleet-system-") as directory:
        home = Path(directory)
        (home / "deploy").symlink_to(ROOT / "deploy")
        options = {"cwd": home, "env": {"PATH": f"{programs}:{PATH}", "HOME": directory}}
        with (home / "log").open("w") as log:
            outer = subprocess.Popen(
                [*prefix, "sh", "-ec", SERVERS], stdout=log, stderr=log, **options
            )

        def run(script, status=0):
            return shell(
                [program("nsenter"), f"--target={outer.pid}", "--net"], script, status, **options
            )

        def ready():
            assert outer.poll() is None, (home / "log").read_text()
            # By then, the process that `run` follows has left this machine's network.
            return (home / "certs").exists() and run("kubectl get --raw=/readyz", None) == "ok"

        try:
            wait_for(ready, "the API server", timeout=300)
            yield run
        finally:
            outer.kill()
            outer.wait()


def test_the_guides_install_and_an_upgrade(cluster):
    commands = block_with("docs/guides/containers.md", "helm install")
    cluster("echo postgresql://a:b@c/d >FILE")
    node = json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "halo"}})
    cluster(f"echo '{node}' | kubectl create -f -")
    assert "STATUS: deployed" in cluster(commands.replace("NODE", "halo"))
    upgrade = f"helm upgrade apufleet {CHART} -n apufleet --reuse-values"
    assert "REVISION: 2" in cluster(f"{upgrade} --set dashboards.enabled=true")
    assert "CRDs" in cluster(f"{upgrade} --set serviceMonitor.enabled=true", status=1)


@pytest.mark.parametrize("release", ["2026", "1-apufleet", "r" * 53], ids=lambda name: name[:10])
def test_an_odd_release_name_installs_whole(cluster, release):
    cluster(f"helm install {release} {CHART} -n n{release} --create-namespace {LEAST}")
    assert len(cluster(f"kubectl -n n{release} get services -o name").split()) == 2


def test_every_field_is_known_and_the_collector_meets_the_restricted_level(cluster):
    said = cluster(
        "kubectl create namespace strict\n"
        "kubectl label namespace strict pod-security.kubernetes.io/warn=restricted\n"
        f"helm template fleet {CHART} {LEAST},dashboards.enabled=true |"
        "kubectl -n strict apply --server-side --validate=strict -f -"
    )
    (warning,) = [line for line in said.splitlines() if "PodSecurity" in line]
    assert 'container "agent"' in warning
