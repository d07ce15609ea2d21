"""Takes the passwords and tokens out of a job's requirements, which are stored and shown.

Each leaves a `${NAME}` behind, which the installer gives uv the value for.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping

from remotetune.execution.jobs.protocol import Packages
from remotetune.execution.jobs.secrets import Masker

_URL = re.compile(r"""[\w+]+://(?:[^\s"']|'(?=[^\s"/]*@))+""")
_LOGIN = re.compile(r"(?P<scheme>[\w+]+)://(?P<user>[^/:?#]*)(?P<password>:[^/?#]*)?@")
_IN_QUERY = re.compile(
    r"(?<=[?&])[\w-]*(?:token|password|secret|signature|sig|api_?key)=[^&#;$]+", re.IGNORECASE
)
# Some services take a token in place of the user's name. An email address is none.
_TOKEN = re.compile(r"(?!.*%40)[\w%+=.~-]{20,}")


def take_out(packages: Packages) -> tuple[Packages, dict[str, str]]:
    """The same packages with no password, and the passwords by name."""
    found = found_in("\n".join([*packages.lines, *packages.constraints, packages.project]))
    names = {value: name for name, value in found.items()}

    def without(url: str) -> str:
        for secret in _secrets_of(url):
            url = url.replace(secret, f"${{{names[secret]}}}", 1)
        return url

    return _with_urls(packages, without), found


def by_reference(packages: Packages, captured: Mapping[str, str]) -> Packages:
    def without(url: str) -> str:
        for name, value in captured.items():
            url = url.replace(value, f"${{{name}}}")
        return url

    return _with_urls(packages, without)


def found_in(text: str) -> dict[str, str]:
    """A name says nothing of its value, so a new password makes no new environment."""
    values = dict.fromkeys(secret for url in _URL.findall(text) for secret in _secrets_of(url))
    return {f"REQUIREMENTS_LOGIN_{number}": value for number, value in enumerate(values, 1)}


def masked(text: str) -> str:
    return Masker(found_in(text).values()).mask(text)


def _secrets_of(url: str) -> list[str]:
    """A password comes with its user, since alone it may be a word that any log or file holds."""
    secret = ""
    if login := _LOGIN.match(url):
        user, password = login["user"], login["password"] or ""
        if password[1:] and "${" not in password:
            secret = password if "${" in user else user + password
        elif "http" in login["scheme"] and _TOKEN.fullmatch(user):
            secret = user
    return [*filter(None, [secret]), *_IN_QUERY.findall(url)]


def _with_urls(packages: Packages, change: Callable[[str], str]) -> Packages:
    def changed(text: str) -> str:
        return _URL.sub(lambda url: change(url[0]), text)

    return dataclasses.replace(
        packages,
        lines=[*map(changed, packages.lines)],
        constraints=[*map(changed, packages.constraints)],
        project=changed(packages.project),
    )
