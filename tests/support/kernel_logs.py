"""Kernel logs for tests, in the format of /dev/kmsg."""

GPU = "0000:c5:00.0"
PREFIX = f"amdgpu {GPU}: amdgpu: "
RESET = f"{PREFIX}GPU reset begin!"
SMU = f"{PREFIX}SMU: No response msg_reg: 17 resp_reg: 0"


def fault(pasid=32771):
    return f"{PREFIX}[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:{pasid})"


def timeout(ring="gfx_0.0.0", signaled=7):
    return f"{PREFIX}ring {ring} timeout, signaled seq={signaled}, emitted seq={signaled + 2}"


def culprit(name, pid):
    return f"{PREFIX} Process {name} pid {pid} thread worker pid {pid + 1}"


def record(sequence, seconds, text, priority=3, device=""):
    raw = text.encode(errors="surrogateescape")
    escaped = "".join(chr(b) if 32 <= b < 127 and b != 92 else f"\\x{b:02x}" for b in raw)
    fields = f" SUBSYSTEM=pci\n DEVICE=+pci:{device}\n" if device else ""
    return f"{priority},{sequence},{round(seconds * 1e6)},-;{escaped}\n{fields}".encode()


class LogFile:
    """A root whose dev/kmsg is a plain file."""

    def __init__(self, root):
        self.root = root
        self.path = root / "dev/kmsg"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.boot("first-boot")

    def boot(self, boot_id):
        path = self.root / "proc/sys/kernel/random/boot_id"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(boot_id)
        self.path.write_bytes(b"")
        self.sequence = 0

    def add(self, seconds, *lines, **options):
        for line in lines:
            self.append(record(self.sequence, seconds, line, **options))
            self.sequence += 1

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def wrap(self, kept):
        """Lose all but the latest records, as a full ring buffer does."""
        self.path.write_bytes(b"".join(self.path.read_bytes().splitlines(True)[-kept:]))
