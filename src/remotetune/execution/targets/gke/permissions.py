"""Whether pods may use a bucket. Kinetic gives their account rights on its own two only."""

import json
from typing import Any

from remotetune.errors import TargetError
from remotetune.execution.targets.gke import auth
from remotetune.execution.targets.gke.cluster_url import ClusterUrl
from remotetune.execution.targets.gke.manifests import ACCOUNT
from remotetune.execution.targets.host_limits import Objection

_WRITE, _READ = "roles/storage.objectAdmin", "roles/storage.objectViewer"
_WRITERS = {_WRITE, "roles/storage.admin", "roles/storage.objectUser"}
_READERS = {_READ, *_WRITERS}
_EVERYONE = {"allUsers", "allAuthenticatedUsers"}
# Who belongs to these does not show in a policy.
_SETS = ("group:", "principal:", "principalSet:")


def objection(cluster: ClusterUrl, bucket: str, *, writes: bool, may_ask: bool) -> Objection | None:
    if bucket in (f"{cluster.project}-kn-{cluster.name}-{use}" for use in ("jobs", "builds")):
        return None
    account = f"kn-{cluster.name}-nodes@{cluster.project}.iam.gserviceaccount.com"
    is_granted = None
    if may_ask:
        account = _account(cluster)
        is_granted = _is_granted(cluster, bucket, f"serviceAccount:{account}", writes)
    if is_granted:
        return None
    verb = "write to" if writes else "read"
    return Objection(
        f"Pods run as {account}, which {'has no' if is_granted is False else 'may have no'} right "
        f"to {verb} gs://{bucket}.\n"
        f"  To grant it: gcloud storage buckets add-iam-policy-binding gs://{bucket} "
        f"--member=serviceAccount:{account} --role={_WRITE if writes else _READ}",
        is_certain=is_granted is False,
    )


def service_account(cluster: ClusterUrl) -> dict[str, Any] | None:
    return cluster.api.find(f"/api/v1/namespaces/{cluster.namespace}/serviceaccounts/{ACCOUNT}")


def _account(cluster: ClusterUrl) -> str:
    found = service_account(cluster) or {}
    bound = found.get("metadata", {}).get("annotations", {}).get("iam.gke.io/gcp-service-account")
    return str(bound or f"{cluster.project}.svc.id.goog[{cluster.namespace}/{ACCOUNT}]")


def _is_granted(cluster: ClusterUrl, bucket: str, member: str, writes: bool) -> bool | None:
    """None if the policies cannot be read, or leave it open."""
    enough, is_open = _WRITERS if writes else _READERS, False
    for group, name in (("storage buckets", f"gs://{bucket}"), ("projects", cluster.project)):
        if (bindings := _bindings(group, name)) is None:
            is_open = True
        for binding in bindings or []:
            role, members = binding["role"], binding.get("members", [])
            is_named = bool({member, *_EVERYONE} & set(members))
            if is_named and role in enough:
                return True
            if role in enough:
                is_open |= any(each.startswith(_SETS) for each in members)
            elif is_named:
                is_open |= _may_suffice(role)
    return None if is_open else False


def _may_suffice(role: str) -> bool:
    is_custom = not role.startswith("roles/")
    return is_custom or role in ("roles/owner", "roles/editor") or "storage.legacy" in role


def _bindings(group: str, name: str) -> list[dict[str, Any]] | None:
    try:
        policy = auth.gcloud(*group.split(), "get-iam-policy", name, "--format=json")
    except TargetError:  # To read a policy takes more than to use the bucket.
        return None
    return list(json.loads(policy).get("bindings", []))
