"""A host: a name, an address and a root folder, with the machine's programs and process ids."""

import os
import shlex
from pathlib import Path

from remotetune.execution.host.worker.accelerator_check import STAND_INS

from .services import Service

CHECKOUT = Path(__file__).resolve().parents[3]
TESTER = 4321
AS_TESTER = ["setpriv", f"--reuid={TESTER}", f"--regid={TESTER}", "--clear-groups"]
# Each host would download and unpack torch and JAX again. No hard link crosses a mount.
ONE_CACHE = {"UV_CACHE_DIR": "/cache/uv", "UV_LINK_MODE": "symlink"}
ACCOUNTS = {
    "passwd": f"""\
root:x:0:0::/root:/bin/bash
sshd:x:100:65534::/run/sshd:/usr/sbin/nologin
nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin
tester:x:{TESTER}:{TESTER}::/home/tester:/bin/bash
""",
    "group": f"root:x:0:\ntty:x:5:\nnogroup:x:65534:\ntester:x:{TESTER}:\n",
    "shadow": "root:*:::::::\ntester:*:::::::\n",
}


class Host:
    """Add mounts and variables, boot it, then start services on it.

    Its folder becomes its `/`. So it sees only what is mounted into it, all that it writes is in
    that folder, and hard links work between its `/tmp` and its `/home`.
    """

    def __init__(self, cleanup, root, network, name, variables):
        self.cleanup = cleanup
        self.name = name
        self.address = network.addresses[name]
        self.folder = root / "hosts" / name
        self.home = self.folder / "home/tester"
        self.variables = {**variables, **ONE_CACHE, "PATH": "/usr/bin:/bin", STAND_INS: "1"}
        self._mounts = []

        for folder in ("home/tester", "root", "run", "proc", "sys", "dev", "tmp", "var/tmp", "shm"):
            (self.folder / folder).mkdir(parents=True)
        for folder in ("tmp", "var/tmp", "shm"):
            (self.folder / folder).chmod(0o1777)
        os.chown(self.home, TESTER, TESTER)
        self._mount_system(network)
        self.mount(root / "meeting")
        self.mount(root / "cache", "/cache")
        self.namespace, self.link = network.attach(name)

    def _mount_system(self, network):
        for path in [
            *map(Path, ("/usr", "/etc", "/opt", "/bin", "/sbin")),
            *Path("/").glob("lib*"),
        ]:
            if path.is_symlink():
                (self.folder / path.name).symlink_to(path.readlink())
            elif path.is_dir():
                self.mount(path, read_only=True)
        self.mount(self.folder / "shm", "/dev/shm")
        lines = [f"{address} {name}\n" for name, address in network.addresses.items()]
        for name, text in {**ACCOUNTS, "hosts": "".join(["127.0.0.1 localhost\n", *lines])}.items():
            self.mount(self.write(f"run/{name}", text), f"/etc/{name}", read_only=True)

    def write(self, path, text, mode=0o644):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return file

    def mount(self, source, target=None, *, read_only=False):
        options = "bind,X-mount.mkdir" + (",ro" if read_only else "")
        self._mounts.append(
            shlex.join(["mount", "-o", options, str(source), f".{target or source}"])
        )

    def boot(self):
        folder = shlex.quote(str(self.folder))
        # The caller's files may lie within a system folder, such as /usr/src.
        hidden = [shlex.quote(f".{path}") for path in (CHECKOUT, Path.home()) if path.parts[2:]]
        script = [
            f"hostname {self.name}",
            f"mount --bind {folder} {folder}",
            f"cd {folder}",
            "mount --rbind /dev dev",
            "mount --rbind /proc proc",
            "mount --rbind /sys sys",
            *self._mounts,
            *(f"[ ! -d {path} ] || mount -t tmpfs -o ro hidden {path}" for path in hidden),
            "pivot_root . mnt",
            "umount --lazy /mnt",
            "echo Booted",
            # This process keeps the namespaces for the services to enter.
            "exec sleep infinity",
        ]
        (self.folder / "mnt").mkdir(exist_ok=True)
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--mount", "--uts"]
        log = self.folder / "boot.log"
        self._init = Service.start(self.cleanup, log, *enter, "sh", "-ec", "\n".join(script))
        self._init.wait_for_line("Booted")

    @property
    def enter(self):
        return ["nsenter", "--target", str(self._init.process.pid), "--net", "--mount", "--uts"]

    def start(self, name, *command):
        return Service.start(self.cleanup, self.folder / f"{name}.log", *self.enter, *command)

    def start_as_tester(self, name, *command):
        variables = {**self.variables, "HOME": "/home/tester", "USER": "tester"}
        settings = [f"{key}={value}" for key, value in variables.items()]
        return self.start(name, *AS_TESTER, "env", "--chdir=/home/tester", *settings, *command)
