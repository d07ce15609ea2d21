"""What a `gke://` URL means. Kinetic's environment variables and profile give the defaults."""

import functools
import re
from typing import Any

from remotetune.env_vars import user_env_vars
from remotetune.errors import TargetError
from remotetune.execution.host.gke.bucket import Bucket
from remotetune.execution.host.gke.kubernetes_api import Api
from remotetune.execution.targets.gke import auth
from remotetune.execution.targets.gke.kinetic_imports import kinetic
from remotetune.execution.targets.url import TargetUrl, malformed

_FORM = (
    "gke://project/zone/cluster[?namespace=NAME&bucket=NAME&image=IMAGE&auto=NAME&patience=SECONDS]"
)
_OPTIONS = ("namespace", "bucket", "image", "auto", "patience")
_PARTS = ("project", "zone", "cluster")


class ClusterUrl:
    def __init__(self, url: str) -> None:
        address = TargetUrl.parse(url, form=_FORM, options=_OPTIONS)
        options = address.options
        parts = [address.machines, *address.path.split("/"), ""]
        if any(parts[3:]):
            raise malformed(url, _FORM)
        self._given = dict(zip(_PARTS, parts, strict=False), namespace=options.get("namespace", ""))
        self.project, self.zone, self.name = map(self._part, _PARTS)
        patience = options.get("patience", str(24 * 3600))
        if not patience.isdecimal() or not int(patience):
            raise TargetError(f"patience is a whole number of seconds above 0, not {patience!r}.")
        self.patience = int(patience)
        self.image = options.get("image") or "built"
        self.auto = options.get("auto")
        bucket = options.get("bucket", "").removeprefix("gs://").rstrip("/")
        # Kinetic's own name for it. To ask Kinetic would make every `attach` import it.
        self._bucket = _checked("bucket", bucket or f"{self.project}-kn-{self.name}-jobs")
        for part in _PARTS:
            _checked(part, self._part(part))
        # Whole, so that `attach` finds the job whatever the variables are by then.
        query = url.partition("?")[2]
        self.url = f"gke://{self.project}/{self.zone}/{self.name}{'?' * bool(query)}{query}"

    @functools.cached_property
    def namespace(self) -> str:
        return _checked("namespace", self._part("namespace"))

    @property
    def api(self) -> Api:
        return auth.api(self.project, self.zone, self.name)

    @property
    def bucket(self) -> Bucket:
        return auth.bucket(self._bucket, self.project)

    @property
    def flags(self) -> str:
        """For Kinetic's commands."""
        return f"--project {self.project} --zone {self.zone} --cluster {self.name}"

    @property
    def gcloud_flags(self) -> str:
        return f"--location={self.zone} --project={self.project}"

    def _part(self, part: str) -> str:
        return self._given[part] or str(self._resolved[part])

    @functools.cached_property
    def _resolved(self) -> Any:
        # Kinetic reads its variables from the environment, and not from .env.
        env_vars = user_env_vars()
        known = {
            part: given or env_vars.get(f"KINETIC_{part.upper()}") or None
            for part, given in self._given.items()
        }
        profiles = kinetic("cli.profiles")
        try:
            return profiles.resolve_infra(**known)
        except profiles.ProfileError as error:
            raise TargetError(
                f"Kinetic's profile cannot be used: {error}\n"
                "  Check KINETIC_PROFILE, or name every part: "
                "gke://project/zone/cluster?namespace=NAME"
            ) from None
        except ValueError:
            raise TargetError(
                f"The target names no project.\n  Set KINETIC_PROJECT, or write it as {_FORM}"
            ) from None


def _checked(part: str, name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.:-]*", name):
        raise TargetError(
            f"{name!r} cannot be the name of a {part}.\n  Write the target as {_FORM}"
        )
    return name
