"""A bridge that joins the machine to one network namespace for each host, and leads nowhere."""

import contextlib
import os
import signal
import socket
import subprocess
import time

from .services import run


class Network:
    def __init__(self, cleanup, names):
        self.cleanup = cleanup
        self.bridge, prefix = _claim_bridge()
        cleanup.callback(run, "ip", "link", "delete", self.bridge)
        self.subnet = f"{prefix}.0/24"
        self.machine = f"{prefix}.1"
        self.addresses = {name: f"{prefix}.{number}" for number, name in enumerate(names, 11)}
        run("ip", "address", "add", f"{self.machine}/24", "dev", self.bridge)
        run("ip", "link", "set", self.bridge, "up")

    def attach(self, name):
        """Makes a host's namespace. Returns its name and that of the machine's end of its link."""
        namespace = link = f"{self.bridge}-{name}"
        run("ip", "netns", "add", namespace)
        self.cleanup.callback(run, "ip", "netns", "delete", namespace)
        run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", namespace)
        self.cleanup.callback(run, "ip", "link", "delete", link)
        self.cleanup.callback(_kill_processes, namespace)
        run("ip", "link", "set", link, "master", self.bridge, "up")
        run("ip", "-n", namespace, "address", "add", f"{self.addresses[name]}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run("ip", "-n", namespace, "link", "set", device, "up")
        return namespace, link


def _claim_bridge():
    """The kernel gives a link's name to one caller only, so the name locks the subnet too."""
    for number in range(256):
        bridge = f"rig{number}"
        if _exists(bridge):
            continue
        try:
            # Unless it has an address of its own, a bridge borrows one as ports come and go.
            mac = f"02:00:c6:12:{number:02x}:01"
            run("ip", "link", "add", bridge, "address", mac, "type", "bridge")
        except subprocess.CalledProcessError:
            if not _exists(bridge):
                raise
        else:
            # RFC 2544 sets this range aside for test networks.
            return bridge, f"198.18.{number}"
    raise SystemExit("The bridges rig0 to rig255 all exist. Delete those that are out of use.")


def _exists(link):
    return any(name == link for _, name in socket.if_nameindex())


def _kill_processes(namespace):
    while pids := run("ip", "netns", "pids", namespace).split():
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.02)
