"""Usage: kubelet FOLDER. Stands in for every node's kubelet, and runs each pod as processes.

A test brings a fate on a pod with the annotation `rig/fate`: one of FATES, or `oom` for the
kernel's kill of its container. A TPU's chips become as many of JAX's CPU devices.
"""

import base64
import json
import math
import sys
import time
import traceback
from pathlib import Path
from urllib.parse import urlsplit

from remotetune.execution.host.worker.accelerator_check import STAND_INS

from .client import Client, now, pod_path, tell
from .containers import Container, image_folder

# The pod's reason and message, and the seconds that it is given.
FATES = {
    "preempt": ("Terminated", "Pod was terminated in response to imminent node shutdown.", 15),
    "evict": ("Evicted", "The node was low on resource: memory. Threshold quantity: 100Mi.", 0),
}
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# A real one waits 10 s before the second restart.
BACK_OFF_SECONDS = 3


class Pod:
    def __init__(self, client, folder, machine, manifest):
        self.client, self.folder, self.machine = client, folder, machine
        self.manifest = manifest
        [self.spec] = manifest["spec"]["containers"]
        self.status = {key: self.spec[key] for key in ("name", "image")}
        self.status |= {"imageID": "", "ready": False, "restartCount": 0}
        self.container = self.ending = self.fate = self.kill_at = None
        self.start_at, self.is_over, self.had_oom = 0, False, False
        self.report(
            {"waiting": {"reason": "ContainerCreating"}}, startTime=now(), podIP=machine["address"]
        )

    def step(self, manifest):
        metadata = manifest["metadata"]
        fate = metadata.get("annotations", {}).get("rig/fate")
        self.fate = FATES.get(fate)
        leaving = "deletionTimestamp" in metadata
        if self.container:
            if fate == "oom" and not self.had_oom:
                self.had_oom = True
                self.end("OOMKilled")
            elif self.container.process.poll() is not None or time.monotonic() > (
                self.kill_at or math.inf
            ):
                self.end()
            elif (leaving or self.fate) and not self.kill_at:
                grace = self.fate[2] if self.fate else metadata["deletionGracePeriodSeconds"]
                self.kill_at = time.monotonic() + grace
                self.container.process.terminate() if grace else self.end()
        elif not self.is_over:
            if leaving or self.fate or not self.should_start():
                self.finish()
            elif time.monotonic() > self.start_at:
                self.start()
        elif leaving and metadata["deletionGracePeriodSeconds"]:
            this_one = {"uid": metadata["uid"]}
            self.client.send(
                "DELETE", pod_path(manifest), {"gracePeriodSeconds": 0, "preconditions": this_one}
            )

    def should_start(self):
        policy = self.manifest["spec"]["restartPolicy"]
        return (
            not self.ending
            or policy == "Always"
            or (policy == "OnFailure" and self.ending["exitCode"])
        )

    def start(self):
        self.start_at = time.monotonic() + 1
        if not (image := image_folder(self.folder, self.spec["image"])):
            message = f'failed to pull and unpack image "{self.spec["image"]}": not found'
            return self.report({"waiting": {"reason": "ErrImagePull", "message": message}})
        if not (files := self.files()):
            return
        server = urlsplit(self.client.access["url"])
        variables = {each["name"]: each["value"] for each in self.spec["env"]} | {
            "KUBERNETES_SERVICE_HOST": server.hostname,
            "KUBERNETES_SERVICE_PORT": server.port,
            "JAX_PLATFORMS": "cpu",
            STAND_INS: "1",
            "JAX_NUM_CPU_DEVICES": self.spec["resources"]
            .get("limits", {})
            .get("google.com/tpu", 1),
        }
        command = [*self.spec["command"], *self.spec["args"]]
        self.container = Container(
            self.machine, self.manifest["metadata"]["name"], image, command, variables, files
        )
        if self.ending:
            self.status["restartCount"] += 1
            self.status["lastState"] = {"terminated": self.ending}
        self.report({"running": {"startedAt": now()}}, phase="Running")

    def files(self):
        """The account's token and the Secrets, once all are there."""
        spec, inside = (
            self.manifest["spec"],
            f"/api/v1/namespaces/{self.manifest['metadata']['namespace']}",
        )
        account = f"{inside}/serviceaccounts/{spec['serviceAccountName']}"
        token = self.client.call("POST", f"{account}/token", {"spec": {}})["status"]["token"]
        files = {
            f"{ACCOUNT}/token": token.encode(),
            f"{ACCOUNT}/ca.crt": Path(self.client.access["ca"]).read_bytes(),
        }
        places = {mount["name"]: mount["mountPath"] for mount in self.spec.get("volumeMounts", [])}
        for volume in (volume for volume in spec.get("volumes", []) if "secret" in volume):
            reply = self.client.send("GET", f"{inside}/secrets/{volume['secret']['secretName']}")
            if not reply.ok:
                return None
            for name, data in reply.json()["data"].items():
                files[f"{places[volume['name']]}/{name}"] = base64.b64decode(data)
        return files

    def end(self, reason=None):
        code, log, self.container = self.container.kill(), self.container.log, None
        self.ending = {
            "exitCode": code,
            "reason": reason or ("Error" if code else "Completed"),
            "finishedAt": now(),
        }
        if code and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            self.ending["message"] = log.read_text(errors="replace")[-2048:]
        self.start_at = time.monotonic() + (BACK_OFF_SECONDS if self.status["restartCount"] else 1)
        if not self.fate:
            self.report({"terminated": self.ending})

    def finish(self):
        self.is_over = True
        fields = {
            "phase": "Succeeded"
            if self.ending and not (self.ending["exitCode"] or self.fate)
            else "Failed"
        }
        if self.fate:
            reason, message, _ = self.fate
            disrupted = {
                "type": "DisruptionTarget",
                "status": "True",
                "reason": "TerminationByKubelet",
            }
            fields |= {
                "reason": reason,
                "message": message,
                "conditions": [disrupted | {"message": message}],
            }
            if reason == "Evicted":
                tell(self.client, self.manifest, "kubelet", reason, message)
        self.report(
            {"terminated": self.ending or {"exitCode": 137, "reason": "ContainerStatusUnknown"}},
            **fields,
        )

    def report(self, state, **fields):
        self.status["state"] = state
        change = {
            "metadata": {"uid": self.manifest["metadata"]["uid"]},
            "status": {"containerStatuses": [self.status], **fields},
        }
        reply = self.client.send("PATCH", f"{pod_path(self.manifest)}/status", change)
        if not reply.ok:
            print(reply.text)


def main(folder):
    client, machines = Client(folder), json.loads(Path(folder, "machines.json").read_text())
    nodes = client.call("GET", "/api/v1/nodes")["items"]
    hosts = {node["metadata"]["name"]: node["metadata"]["labels"]["rig/host"] for node in nodes}
    manifests, pods = client.mirror("/api/v1/pods"), {}
    print("Ready")
    while True:
        current = {
            uid: each for uid, each in list(manifests.items()) if each["spec"].get("nodeName")
        }
        for uid in pods.keys() - current.keys():  # As if its node had vanished.
            if container := pods.pop(uid).container:
                container.kill()
        for uid, manifest in current.items():
            try:
                if uid not in pods:
                    pods[uid] = Pod(
                        client, folder, machines[hosts[manifest["spec"]["nodeName"]]], manifest
                    )
                pods[uid].step(manifest)
            except (AssertionError, OSError):
                traceback.print_exc()
        time.sleep(0.05)


if __name__ == "__main__":
    main(sys.argv[1])
