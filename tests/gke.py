"""Looks at a cluster and its bucket through Kubernetes' and Google's own clients."""

import contextlib
import json
from urllib.parse import parse_qs, urlsplit

from google.cloud import storage
from kubernetes import client, config

from tests import programs


class Cluster:
    def __init__(self, url):
        self.url = url
        parts = urlsplit(url)
        options = {name: values[0] for name, values in parse_qs(parts.query).items()}
        zone, name = parts.path.strip("/").split("/")
        self.namespace = options.get("namespace", "default")
        bucket = options.get("bucket", f"{parts.netloc}-kn-{name}-jobs")
        self.bucket = storage.Client(parts.netloc).bucket(bucket)
        api = config.new_client_from_config(context=f"gke_{parts.netloc}_{zone}_{name}")
        self.core, self._objects = client.CoreV1Api(api), client.CustomObjectsApi(api)

    def objects(self, job=None, kinds=None, namespace=None):
        """Everything in the namespace that bears the job's id, or any job's."""
        found, namespace = [], namespace or self.namespace
        raw = {"_preload_content": False, "label_selector": f"job-id={job.id}" if job else "job-id"}
        for plural, group in {
            "pods": None,
            "secrets": None,
            "jobs": "batch",
            "leaderworkersets": "leaderworkerset.x-k8s.io",
            "roles": "rbac.authorization.k8s.io",
            "rolebindings": "rbac.authorization.k8s.io",
        }.items():
            if kinds and plural not in kinds:
                continue
            if group:
                reply = self._objects.list_namespaced_custom_object(
                    group, "v1", namespace, plural, **raw
                )
            else:
                reply = getattr(self.core, f"list_namespaced_{plural[:-1]}")(namespace, **raw)
            found += json.loads(reply.data)["items"]
        return found

    def pods(self, job):
        return sorted(self.objects(job, ["pods"]), key=lambda pod: pod["metadata"]["name"])

    def assert_nothing_is_left(self, job):
        with contextlib.suppress(AssertionError):
            programs.eventually(lambda: not self.objects(job), seconds=90)
        assert [each["metadata"]["name"] for each in self.objects(job)] == []

    def blobs(self, job):
        """The job's objects, ours and Kinetic's, and all that was uploaded for it."""
        names = [f"{job.id}/", f"remotetune/jobs/{job.id}/"]
        spec = self.bucket.blob(f"{names[1]}spec.json").download_as_bytes()
        for digest in json.loads(spec)["content"]:
            names.append(f"remotetune/content/sets/{digest}")
            listed = json.loads(self.bucket.blob(names[-1]).download_as_bytes())
            names += [f"remotetune/content/blobs/{blob.rstrip('x')}" for blob in listed.values()]
        return [blob for prefix in names for blob in self.bucket.list_blobs(prefix=prefix)]
