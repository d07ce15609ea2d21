"""A password in the requirements reaches uv, and nothing else."""

import base64
import functools
import http.server
import os
import sysconfig
import threading
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

import pytest
import uv

from remotetune import errors, remote
from remotetune.execution.host.node.installer import Installer
from remotetune.execution.jobs.protocol import EnvVars
from remotetune.execution.packaging import url_passwords, versions
from remotetune.execution.packaging.requirements import Requirements
from tests import programs

WORD = "-".join(["must", "stay", "unstored"])
PASSWORD = f"{WORD}/@'"
LOGIN = f"me:{quote(PASSWORD, safe='')}"
WHEEL = "private/private-1-py3-none-any.whl"


@pytest.fixture
def index(tmp_path_factory, monkeypatch):
    """The address of an index that has one package, and wants a login."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            is_known = given.decode() in (f"me:{PASSWORD}", f"{WORD}-as-a-user:")
            return super().send_head() if is_known else self.send_error(401)

        def log_message(self, *_):
            pass

    folder = tmp_path_factory.mktemp("index")
    (folder / "private").mkdir()
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: private\nVersion: 1"
        wheel.writestr("private-1.dist-info/METADATA", metadata)
        wheel.writestr("private-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
        wheel.writestr("private-1.dist-info/RECORD", "")
        wheel.writestr("private.pth", sysconfig.get_path("purelib"))  # What a worker imports.
    monkeypatch.setattr(versions, "_own_requirements", lambda extras: [])
    handler = functools.partial(Guarded, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def choose(source=None, secrets=None):
    needed = Requirements(source, Path.cwd(), lambda files: "digest")
    return url_passwords.take_out(versions.choose(needed, (), "cpu", secrets or {}))


def installer(home, index, wanted, variables):
    environ = {
        "REMOTETUNE_UV": uv.find_uv_bin(),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"http://{index}/closed",
        "UV_CACHE_DIR": str(home / "uv"),
        "UV_COMPILE_BYTECODE": "0",
    }
    return Installer(home, wanted, variables, environ)


PROJECT = 'project = {name = "app", dependencies = ["private"]}\n[tool.uv]\n'
PLACES = {
    "line": {"requirements.txt": f"private @ URL/{WHEEL}"},
    "option": {"requirements.txt": "--index-url URL\nprivate"},
    "constraint": {"requirements.txt": "-c c.txt\nprivate", "c.txt": f"private @ URL/{WHEEL}"},
    "index": {"pyproject.toml": PROJECT + 'index = [{url = "URL", default = true}]'},
    "source": {
        "pyproject.toml": PROJECT + 'sources.private.index = "our.own"\n'
        'index = [{name = "our.own", url = "URL", explicit = true}]'
    },
    "override": {"pyproject.toml": PROJECT + f'override-dependencies = ["private @ URL/{WHEEL}"]'},
}


@pytest.mark.parametrize(
    ("place", "login", "captured"),
    [
        *((place, LOGIN, {}) for place in PLACES),
        ("index", f"{WORD}-as-a-user", {}),
        *((place, LOGIN, {"WORD": LOGIN[3:]}) for place in ("constraint", "index")),
    ],
    ids=[*PLACES, "token", "captured-constraint", "captured-index"],
)
def test_uv_gets_the_password_and_no_file_does(home, index, monkeypatch, place, login, captured):
    url = f"http://{login}@{index}"
    programs.write({name: text.replace("URL", url) for name, text in PLACES[place].items()})
    wanted, logins = choose(secrets=captured)
    assert WORD not in repr(wanted)
    run_uv = Installer._uv

    def watched(self, *arguments, **options):
        said = run_uv(self, *arguments, **options)
        assert programs.files_holding(WORD, home) == []  # The scratch files are still there.
        return said

    monkeypatch.setattr(Installer, "_uv", watched)
    host = installer(home, index, wanted, EnvVars({}, captured, logins))
    assert host.wait(60)
    assert list(host.folder.glob("lib/*/*/private-1.dist-info"))


def test_a_job_installs_with_a_password_that_it_neither_stores_nor_sees(home, index, monkeypatch):
    def look():
        return metadata.version("private"), any("unstored" in each for each in os.environ.values())

    monkeypatch.setenv("UV_CACHE_DIR", str(home / "uv"))
    monkeypatch.setattr(
        "remotetune.execution.packaging.project._folder_of", lambda function: Path.cwd()
    )
    programs.write({"requirements.txt": f"--index-url http://{LOGIN}@{index}\nprivate"})
    with pytest.warns(match=r"stay here.*requirements\.txt"):
        assert remote(look, requirements="requirements.txt")() == ("1", False)
    assert programs.files_holding(WORD, home) == []


def test_a_wrong_password_is_not_shown(home, index):
    wanted, logins = choose([f"private @ http://{WORD}-of-nobody@{index}/{WHEEL}?token={WORD}"])
    with pytest.raises(errors.InstallError, match="401") as refused:
        installer(home, index, wanted, EnvVars({}, {}, logins)).wait(60)
    with pytest.raises(errors.ConfigError, match="not a requirement") as malformed:
        choose([f"private @ http://{LOGIN}@{index}/{WHEEL} and more"])
    assert WORD not in f"{refused.value}{malformed.value}"


def test_the_environment_does_not_depend_on_the_password():
    one, other = (choose([f"-i https://me:{word}@example.org"])[0] for word in ("old", "new"))
    assert one.digest == other.digest


@pytest.mark.parametrize(
    ("url", "secrets"),
    [
        ("git+ssh://git@example.org/a.git@v1", []),
        ("https://example.org:8443/a@b?key=c", []),
        ("https://someone.with.a.long.name%40example.org@example.org", []),
        ("https://me:${TOKEN}@example.org", []),
        ("https://${NAME}:word@example.org", [":word"]),
        ("'https://me@example.org:it's@example.org/a@b'", ["me@example.org:it's"]),
        ("'https://example.org/a?v=1&private_token=word'", ["private_token=word"]),
    ],
)
def test_what_counts_as_a_password(url, secrets):
    assert list(url_passwords.found_in(f"--find-links {url}").values()) == secrets


def test_a_local_package_that_would_carry_a_password_is_refused():
    needs = f'project.dependencies = ["private @ https://{LOGIN}@example.org/{WHEEL}"]'
    programs.write({"lib/pyproject.toml": needs})
    with pytest.raises(errors.BundleError, match=r"pyproject\.toml holds"):
        choose(["./lib"])
