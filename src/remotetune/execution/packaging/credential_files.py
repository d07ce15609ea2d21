"""Tells whether a file holds a credential, by its name and by what is in it."""

import codecs
import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.jobs import token_patterns
from remotetune.execution.storage import digests

# A file of settings or a key store is shorter than this.
_HEAD = 2**16
# How far a project's text is searched for tokens, and any file for a captured value.
_MAX_SEARCHED = 100 * 2**20

_USUAL = re.compile(r".*\.env|\.env\..*|\.envrc|\.netrc")
_CODE = re.compile(r"\.(py[iwx]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cu|rs|go|java|rb|md|rst|html)$")
_ROWS = re.compile(r"\.(jsonl|ndjson|[ct]sv)$")
_SETTINGS = re.compile(
    r"(^\.?[^.]*|\.(ya?ml|toml|json|ini|cfg|cnf|conf(ig)?|properties|tfvars|(ba|z)?sh))$"
)
_BACKUP = re.compile(r"([._ -](bak|backup|old|orig|save|copy|swp|\(?\d+\)?)|~)+$")
_SUSPECT_NAME = re.compile(
    r"(?<![a-z])(cred(ential)?s?|secrets?|token|passw(or)?ds?|logins?|auth|(api|access)?keys?"
    r"|env|db|database)(?![a-z])"
)
_FOLDER = re.compile(r"(^|/)\.(ssh|aws|azure|gnupg|kube|envs?|secrets|config/gcloud)/", re.I)
_BY_NAME = {
    "holds environment variables": re.compile(
        r"[._]env(?!iron).*|.*\.env(rc)?([._ -](?!(json|ya?ml|toml)$).*)?|\.(flask|dot)env"
        r"|env[._-](local|dev|development|prod|production|staging)"
    ),
    "holds logins": re.compile(
        r"[._]?netrc|\.(pgpass|my\.cnf|mylogin\.cnf|pypirc|npmrc|git-credentials|dockercfg|s3cfg"
        r"|boto|htpasswd|vault-token|databrickscfg|authinfo)|pgpass\.conf|kaggle\.json"
        r"|stored_tokens|rclone\.conf|(token|credentials)\.pickle|.*\.keytab"
    ),
    "is a private key": re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|secring\.gpg|.*\.ppk"),
    "is a key store": re.compile(r".*\.(p12|pfx|jks|jceks|keystore|kdbx)"),
    "is Terraform's state": re.compile(r".*\.tfstate"),
}
_ONLY_CERTIFICATES = re.compile(r"truststore|cacerts")
_BY_FIRST_BYTES = {
    "is a key store": re.compile(
        rb"\xfe\xed\xfe\xed|\xce\xce\xce\xce\0\0|\x03\xd9\xa2\x9a"  # JKS, JCEKS, KeePass
        rb"|0(\x80|\x82..)\x02\x01\x030",  # PKCS #12
        re.DOTALL,
    ),
    "is a private key": re.compile(
        rb"0(\x82..|\x81.|[.w])\x02\x01(\0(0.\x06|\x02[\x81\x82])|\x01\x04[ 0B])"  # DER
        rb"|(\x94.|\x95..|\xc5.{1,2})\x04.{4}[\x01\x11\x13\x16][\x03-\x10]",  # OpenPGP
        re.DOTALL,
    ),
}
_PRIVATE_KEYS = (
    # A mention has no body. In JSON or code, the body's lines are escaped or quoted.
    re.compile(
        r"PRIVATE KEY(?: BLOCK)? ?-{4,5}(?:[\s\"',]|\\+[nr]|[A-Z][\w-]+: [^\n\\]*+){0,80}+"
        r"[A-Za-z0-9+/]{40}"
    ),
    re.compile(r"PuTTY-User-Key-File-\d: [\w@.-]+\r?\nEncryption"),
    re.compile(r"AGE-SECRET-KEY-1[A-Z0-9]{58}"),
)
_TOKENS = tuple(re.compile(form, re.ASCII) for form in token_patterns.FORMS)
_BY_START = {
    "is a private key": re.compile(r"\s*-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----\s+[^\s<.]"),
    "is Terraform's state": re.compile(r'\s*\{\s*"version": ?\d+,\s*"terraform_version"'),
    "holds logins": re.compile(
        r"(#.*\n|\s)*+(machine\s+\S+\s+login\s+\S+\s+password\s"  # netrc
        r"|[\w.*-]+:(\d{4,5}|\*):[\w*-]+:[\w*-]+:\S+\s*$)"  # pgpass
        r"|(User name,(Password,)?)?Access key ID,Secret access key"
    ),
}
_IN_SETTINGS = re.compile(
    r'"private_key": ?"-----BEGIN|"auths":\s*\{[^@]{0,500}?"(auth|identitytoken)": ?"[^"]'
    r"|client-key-data\"?: ?\"?\w|AccountKey=[\w+/]{40}"
    r"|\"(client_secret|refresh_token)\": ?\"(?!(?i:your))[\w/.-]{8,}\""
    r"|(?i:aws_secret_access_key) ?= ?(?!(?i:your))[\w+/]{16}"
)
_ASSIGNED = re.compile(
    r"(?:(?P<sure>passw(?:or)?d|passphrase|(?:api|access|secret|private|account)[_-]?key"
    r"|client[_-]?secret)|(?:(?<![a-z])(?<!(?:pad|eos|bos|eot|unk|sep|cls)_)(?<!mask_)|auth|access|api)token|secret)"
    r"[\"']?[ \t]*[:=][ \t]*[\"']?"
    r"(?P<value>[^\s\"',]{4,200})[\"']?[ \t]*(?=[,}#\r\n]|$)",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"[$<{%\[(!*/~.|>]|(your|token-abc|change|example|dummy|todo|xxx|os\.|env[:.(])"
    r"|(none|null|true|false|empty|string|password|secret|token|(?-i:[A-Z]+(_[A-Z]+)+))$"
    r"|.*\.(json|pem|key|txt)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Za-z][a-z_ -]{0,14}|\d{1,9}")


@dataclass(frozen=True)
class Finding:
    what: str
    line: int | None = None


_found: dict[tuple[str, bool], tuple[object, Finding | None]] = {}


def is_usual(name: str) -> bool:
    """Whether nobody would expect a file of this name to be sent."""
    return bool(_USUAL.fullmatch(name.rpartition("/")[2]))


def find(name: str, path: Path, secrets: Mapping[str, str], *, is_data: bool) -> Finding | None:
    """Data may be of any size, so only the start of it is searched for tokens."""
    if _FOLDER.search(name) and not _CODE.search(name) and not name.endswith(".pub"):
        return Finding("is in a folder of credentials")
    version, key = digests.version(path.stat()), (str(path), is_data)
    known, finding = _found.get(key, (None, None))
    if not version or known != (version, secrets):
        finding = _by_name(path.name) or _by_content(path, secrets, is_data)
        if not finding and path.is_symlink():
            finding = _by_name(path.resolve().name)
        _found[key] = (version, secrets), finding
    return finding


def _normalized(name: str) -> str:
    return _BACKUP.sub("", name.lower())


def _by_name(name: str) -> Finding | None:
    name = _normalized(name)
    if (_CODE.search(name) and not name.startswith(".env.")) or _ONLY_CERTIFICATES.search(name):
        return None
    return next((Finding(what) for what, form in _BY_NAME.items() if form.fullmatch(name)), None)


def _by_content(path: Path, secrets: Mapping[str, str], is_data: bool) -> Finding | None:
    name = _normalized(path.name)
    with path.open("rb") as file:
        raw = file.read(_HEAD)
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Rows gathered from the web hold other people's keys, and a job cannot do without its rows.
        is_list = name.endswith(".json") and re.match(rb"\s*\[\s*[\[{]", raw)
        is_rows = (is_list or _ROWS.search(name)) and not _SUSPECT_NAME.search(name)
        is_searched = (is_utf16 or b"\0" not in raw) and not is_rows
        if len(raw) == _HEAD and (secrets or (is_searched and not is_data)):
            raw += file.read(_MAX_SEARCHED - _HEAD)
    for what, magic in _BY_FIRST_BYTES.items():
        if len(raw) < _HEAD and magic.match(raw) and not _ONLY_CERTIFICATES.search(name):
            return Finding(what)
    if is_utf16:
        raw = raw.decode("utf-16", "replace").encode()
    for variable, value in secrets.items():
        if (start := _offset_of(value, raw)) >= 0:
            return Finding(f"holds the value of {variable}", raw.count(b"\n", 0, start) + 1)
    if not is_searched:
        return None
    text = (raw[:_HEAD] if is_data else raw).decode("utf-8-sig", "replace")
    for what, match in _matches(name, text, is_short=len(raw) < _HEAD):
        if match:
            return Finding(what, text.count("\n", 0, match.start()) + 1)
    return None


def _offset_of(value: str, raw: bytes) -> int:
    start = raw.find(os.fsencode(value))
    if start < 0 or os.path.exists(value):  # Such as GOOGLE_APPLICATION_CREDENTIALS=key.json.
        return -1
    if not _WORD.fullmatch(value):
        return start
    # A password such as `postgres` is also a word, and counts only where it is given as one.
    given = rf"(?i:pass\w*|pwd|secret|token|key)[\"']? ?[:=] ?[\"']?{value}\b|:{value}@"
    match = re.search(given.encode(), raw)
    return match.start() if match else -1


def _matches(name: str, text: str, *, is_short: bool) -> Iterator[tuple[str, re.Match[str] | None]]:
    yield from (("holds a private key", form.search(text)) for form in _PRIVATE_KEYS)
    yield from (("holds a token or a password", form.search(text)) for form in _TOKENS)
    if _CODE.search(name):
        return
    yield from ((what, form.match(text[:4096])) for what, form in _BY_START.items())
    is_suspect = bool(_SUSPECT_NAME.search(name))
    is_list = re.match(r'\s*\[\s*[\[{"]', text)
    if not is_short or not (is_suspect or (_SETTINGS.search(name) and not is_list)):
        return
    yield "holds a login", _IN_SETTINGS.search(text)
    is_secret = functools.partial(_is_secret, is_suspect=is_suspect)
    yield "holds a login", next(filter(is_secret, _ASSIGNED.finditer(text)), None)
    is_exempt = name.endswith(".pub") or name.startswith(("env.", "db.", "database."))
    if is_suspect and not is_exempt:
        yield "holds a token", re.fullmatch(r"(?=\S*\d|\S{20})[\w+/=.:~!@#$%^&*-]{8,}\s*", text)


def _is_secret(assigned: re.Match[str], *, is_suspect: bool) -> bool:
    """A `token` is as often a tokenizer's, so its value must look more like a secret."""
    value = assigned["value"]
    if _PLACEHOLDER.match(value) or not value.isascii():
        return False
    is_mixed = bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))
    if assigned["sure"]:
        return is_suspect or (is_mixed and len(value) >= 7)
    return is_mixed and len(value) >= (8 if is_suspect else 20)
