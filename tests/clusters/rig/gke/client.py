"""The administrator's client of the test cluster, for its stand-ins and for tests."""

import json
import threading
import time
from pathlib import Path

import requests


class Client:
    def __init__(self, folder):
        self.access = json.loads(Path(folder, "access.json").read_text())
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, self.access["ca"]
        self._session.headers["Authorization"] = f"Bearer {self.access['tokens']['admin']}"

    def send(self, method, path, body=None, **options):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        return self._session.request(
            method, self.access["url"] + path, json=body, headers=headers, **options
        )

    def call(self, method, path, body=None, **query):
        reply = self.send(method, path, body, params=query)
        assert reply.ok, reply.text
        return reply.json()

    def create(self, path, metadata, **fields):
        named = {"name": metadata} if isinstance(metadata, str) else metadata
        return self.call("POST", path, {"metadata": named, **fields})

    def mirror(self, path):
        """A dictionary of these objects by uid, which a thread keeps up to date."""
        known = {}

        def follow():
            while True:
                listed = self.call("GET", path)
                current = {item["metadata"]["uid"]: item for item in listed["items"]}
                known.update(current)
                for uid in known.keys() - current.keys():
                    del known[uid]
                since = {"watch": "1", "resourceVersion": listed["metadata"]["resourceVersion"]}
                for line in self.send("GET", path, params=since, stream=True).iter_lines(None):
                    change = json.loads(line or '{"type": "NONE"}')
                    if change["type"] == "DELETED":
                        known.pop(change["object"]["metadata"]["uid"], None)
                    elif change["type"] in ("ADDED", "MODIFIED"):
                        known[change["object"]["metadata"]["uid"]] = change["object"]
                time.sleep(0.1)

        threading.Thread(target=follow, daemon=True).start()
        return known


def pod_path(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def tell(client, pod, source, reason, message):
    """Record an event about a pod."""
    about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
    client.create(
        f"/api/v1/namespaces/{about['namespace']}/events",
        f"{about['name']}.{time.time_ns():x}",
        involvedObject=about,
        source={"component": source},
        reason=reason,
        message=message,
        lastTimestamp=now(),
    )
