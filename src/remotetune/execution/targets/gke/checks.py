"""What `doctor` asks of a cluster. A call makes the quick ones too, before it uploads anything."""

import os
import shutil

from remotetune.errors import TargetError
from remotetune.execution.host.gke.bucket import LOG_IN
from remotetune.execution.host.gke.job_store import JOBS
from remotetune.execution.host.gke.workload import LWS_GROUP
from remotetune.execution.targets.gke import pools
from remotetune.execution.targets.gke.cluster_url import Site
from remotetune.execution.targets.gke.kinetic_imports import WHICH_CLI
from remotetune.execution.targets.gke.manifests import ACCOUNT, RBAC
from remotetune.execution.targets.gke.permissions import objection

# Whoever grants a right has to hold it, so these include the pods'.
_RIGHTS = {
    ("batch", "jobs"): "create get patch delete",
    (LWS_GROUP, "leaderworkersets"): "create get",
    ("", "secrets"): "create",
    (RBAC, "roles"): "create",
    (RBAC, "rolebindings"): "create",
    ("", "pods"): "get list",
    ("", "events"): "get list",
    ("", "serviceaccounts"): "get",
}
_GRANT = "  Ask for roles/container.admin on the project, or for these rights in the namespace."


def credentials(site: Site) -> str:
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    if not shutil.which("gcloud"):
        raise TargetError("gcloud is not installed.\n  Install Google Cloud's CLI.")
    if not shutil.which("gke-gcloud-auth-plugin"):
        raise TargetError(
            "gke-gcloud-auth-plugin is not installed.\n"
            "  Run `gcloud components install gke-gcloud-auth-plugin`."
        )
    try:
        found, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        found.refresh(Request())
    except GoogleAuthError as error:
        raise TargetError(f"Google does not log this machine in: {error}\n{LOG_IN}") from None
    return f"Google gives a token to {getattr(found, 'service_account_email', 'your account')}"


def cluster(site: Site) -> str:
    version = (site.api.find("/version") or {}).get("gitVersion")
    require_account(site)
    require_gangs(site)
    return f"Kubernetes {version}, with LeaderWorkerSets and Kinetic's account in {site.namespace}"


def require_account(site: Site) -> None:
    if not site.api.find(f"/api/v1/namespaces/{site.namespace}/serviceaccounts/{ACCOUNT}"):
        raise TargetError(
            f"The cluster has no namespace {site.namespace!r} with a service account {ACCOUNT!r}.\n"
            f"  `kinetic up {site.flags}` makes one in 'default'. One in another namespace needs "
            f"the same Workload Identity binding.\n{WHICH_CLI}"
        )


def require_gangs(site: Site) -> None:
    if not site.api.find(f"/apis/{LWS_GROUP}/v1"):
        raise TargetError(
            "The cluster has no LeaderWorkerSet API, which a job on several hosts needs.\n"
            f"  `kinetic up {site.flags}` installs it.\n{WHICH_CLI}"
        )


def node_pools(site: Site) -> str:
    return "; ".join(f"{pool.name} has {pool}" for pool in pools.read(site).pools) or "none yet"


def require_bucket(site: Site) -> None:
    try:
        site.bucket.listing(f"{JOBS}/", most=1)
    except FileNotFoundError:
        raise TargetError(
            f"The bucket {site.bucket.url()} does not exist.\n"
            f"  `kinetic up {site.flags}` makes the cluster's own. ?bucket=NAME names another.\n"
            f"{WHICH_CLI}"
        ) from None


def bucket(site: Site) -> str:
    require_bucket(site)
    key = f"remotetune/trial-{os.urandom(8).hex()}"
    site.bucket.put(key, b"trial")
    site.bucket.get(key)
    site.bucket.remove([key])
    found = f"{site.bucket.url()} can be listed, written, read and deleted from"
    refusal = objection(site, site.bucket.name, writes=True, may_ask=True)
    if refusal and refusal.is_certain:
        raise TargetError(refusal.message)
    return f"{found}. {refusal.message}" if refusal else found


def permissions(site: Site) -> str:
    def is_allowed(group: str, plural: str, verb: str) -> bool:
        asked = {"namespace": site.namespace, "group": group, "resource": plural, "verb": verb}
        review = {"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": asked}}
        answer = site.api.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    lacking = [
        f"{verb} {plural}"
        for (group, plural), verbs in _RIGHTS.items()
        for verb in verbs.split()
        if not is_allowed(group, plural, verb)
    ]
    if lacking:
        raise TargetError(
            f"In {site.namespace}, this account may not: {', '.join(lacking)}.\n{_GRANT}"
        )
    return f"this account may run jobs in {site.namespace}"
