"""What `kinetic up` would make: a real control plane and a storage emulator, with stand-ins for
the kubelet, the LeaderWorkerSet controller and Google's login."""

import json
import sys
from pathlib import Path

from ..hosts import CHECKOUT
from ..services import Service
from . import control, login, wheels
from .layout import BUCKETS, CLUSTER, CONTROL, IMAGE, POD_HOSTS, PROJECT, STORAGE_PORT, ZONE

HOSTS = [CONTROL, *POD_HOSTS]


def start(cleanup, root, hosts):
    """Returns the variables that lead a caller there."""
    folder = root / "gke"
    (folder / "images").mkdir(parents=True)
    (folder / "images").chmod(0o777)
    wheels.write_libtpu(root / "cache/wheels")
    address = hosts[CONTROL].address
    google = f"http://{address}:{STORAGE_PORT}"
    for name in POD_HOSTS:
        for image in ("image", "core-image"):
            hosts[name].mount(Path(sys.prefix, image), f"/{image}", read_only=True)
        hosts[name].mount(folder / "images", "/images", read_only=True)
        for mount_point in ("app", "containers", "var/run/secrets"):
            (hosts[name].folder / mount_point).mkdir(parents=True)
        hosts[name].boot()

    def start_own(module, *arguments):
        inside = ["nsenter", f"--net=/run/netns/{hosts[CONTROL].namespace}"]
        command = [*inside, sys.executable, "-u", "-m", f"{__name__}.{module}", *arguments]
        return Service.start(cleanup, folder / f"{module}.log", *command, cwd=CHECKOUT)

    storage = start_own("storage", folder / "buckets", *BUCKETS)
    access = control.start(hosts[CONTROL], folder)
    machines = {
        name: {
            "enter": hosts[name].enter,
            "address": hosts[name].address,
            "folder": str(hosts[name].folder),
            "variables": hosts[name].variables | {"STORAGE_EMULATOR_HOST": google},
        }
        for name in POD_HOSTS
    }
    (folder / "machines.json").write_text(json.dumps(machines))
    for service in (storage, start_own("kubelet", folder), start_own("lws", folder)):
        service.wait_for_line("Ready")
    return login.install(root, folder, access, google) | {
        "STORAGE_EMULATOR_HOST": google,
        # Never the default image, which would ask Google for a build.
        "CLUSTER_GKE": f"gke://{PROJECT}/{ZONE}/{CLUSTER}?image={IMAGE}",
    }
