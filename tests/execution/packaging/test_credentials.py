"""Credentials stay on this machine, by every route that files take."""

import base64
import json
import os
import re
import warnings
from pathlib import Path

import pytest

from remotetune import Data, errors
from remotetune.execution.client import script
from remotetune.execution.jobs.options import Options
from remotetune.execution.jobs.token_patterns import TOKEN
from remotetune.execution.packaging import credential_files
from remotetune.execution.packaging.project import files_of, project_around, remove_secrets
from remotetune.execution.storage import digests
from tests import programs

BODY = base64.b64encode(bytes(range(96))).decode()
MIXED = "aB3dE5gH7j" * 9
HUB = "hf" + "_" + MIXED[:34]
PASSWORD = MIXED[:12]


def pem(kind, head=""):
    return f"-----BEGIN {kind}-----\n{head}{BODY[:64]}\n{BODY[64:]}\n-----END {kind}-----\n"


KEY = pem("PRIVATE KEY")
USUAL = dict.fromkeys([".env", "sub/.env.local", "prod.env", ".envrc", ".netrc"], "A=1")
SPELLINGS = ".ENV .env-local .env_prod prod.env.bak Prod.Env .env~ env.local _netrc .netrc.old"
NAMES = "id_ed25519 kaggle.json .pgpass .my.cnf .pypirc .npmrc .git-credentials a.p12 a.tfstate"
SECRET = dict.fromkeys(f"{SPELLINGS} {NAMES}".split(), "") | {
    "keys/deploy": pem("OPENSSH PRIVATE KEY"),
    "both.pem": pem("CERTIFICATE") + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\n\n"),
    "me.asc": pem("PGP PRIVATE KEY BLOCK", "Version: 2\n\n"),
    "putty": "PuTTY-User-Key-" + "File-3: ssh-rsa\nEncryption: none\n",
    "robot-1f3a.json": json.dumps({"type": "service_account", "private_key": KEY}),
    "app.json": json.dumps({"installed": {"client_secret": MIXED[:24]}}),
    "aws/credentials": f"[default]\naws_secret_access_key = {MIXED[:40]}\n",
    "me_accessKeys.csv": f"Access key ID,Secret access key\na,{MIXED[:40]}\n",
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {BODY}\n",
    "docker/config.json": json.dumps({"auths": {"registry": {"auth": BODY[:20]}}}),
    "api_token.txt": MIXED[:20] + "\n",
    "secrets.toml": 'password = "swordfish"\n',
    "service.ini": f"[db]\npassword = {PASSWORD}\n",
    "settings.yaml": f"url: postgres://me:{PASSWORD}@db.internal/rows\n",
    "state.json": '{"version": 4, "terraform_version": "1.9"}',
    "start.sh": f"export HF_TOKEN={HUB}\n",
    "scratch.py": f"login({HUB!r})\n",
}
BINARY = {
    "store": b"\xfe\xed\xfe\xed\0\0\0\2",
    "client.bin": b"0\x82\x09\x01\x02\x01\x030\x82\0",
    "key.der": b"0\x82\x04\xbd\x02\x01\x000\x0d\x06",
    "windows.txt": HUB.encode("utf-16"),
}
HARMLESS = {
    "credentials.py": "password = os.environ['PASSWORD']",
    "secrets.py": "HEADER = '-----BEGIN " + "PRIVATE KEY-----'",
    "my.env.py": "",
    "tokenizer.json": json.dumps({"vocab": {"password": 12345678, "token": 7}}),
    "tokenizer_config.json": json.dumps({"pad_token": "<|reserved_special_token_0|>"}),
    "tokens.txt": "the\nof\n",
    "id_ed25519.pub": f"ssh-ed25519 {BODY}",
    "public.key": pem("PUBLIC KEY"),
    "ca.pem": pem("CERTIFICATE"),
    "train.jsonl": json.dumps({"text": f"{KEY} {HUB}"}),
    "calls.json": json.dumps([{"password": PASSWORD}]),
    "README.md": f"HF_TOKEN=hf_{'x' * 34} postgres://user:password@host/db",
    "db.yaml": "password: ${DB_PASSWORD}\napi_key: null\ntoken: HF_TOKEN\n",
    "environment.yml": "name: a",
    "cartpole.env.yaml": "steps: 4",
}


def project(secrets=None, data=(), folder="."):
    found = project_around(Path(folder).resolve(), [Data(each) for each in data])
    remove_secrets(found, secrets or {})
    return set(found.files)


ROUTES = {
    "project": lambda secrets: project(secrets, folder="app"),
    "run --data": lambda secrets: {name[4:] for name in project(secrets, ["app"])},
    "Data": lambda secrets: {name[4:] for name in Data("app").files(secrets)},
    "package": lambda secrets: set(files_of(Path("app").resolve(), secrets)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_credentials_stay_with_one_warning_until_a_line_asks_for_them(route, monkeypatch):
    monkeypatch.setattr("remotetune.execution.packaging.credential_filter._MAX_NAMED", 100)
    secret = SECRET | {"notes.txt": "a\nit is correct-horse-9"}
    if route == "package":
        del secret["scratch.py"]
    harmless = HARMLESS | {"setup.py": "", ".remotetuneignore": "!keys/\n!*\n"}
    programs.write(USUAL | secret | harmless, "app")
    for name, raw in BINARY.items():
        Path("app", name).write_bytes(raw)
    Path("app/link").symlink_to(".env")
    with pytest.warns(errors.RemoteTuneWarning) as warned:
        assert ROUTES[route]({"PASS": "correct-horse-9"}) == set(harmless)
    [said] = [str(each.message) for each in warned]
    assert set(re.findall(r"[:,] (?:app/)?(\S+) (?:holds|is) ", said)) == {*secret, *BINARY, "link"}
    assert "notes.txt holds the value of PASS (line 2)" in said
    programs.write({"app/.remotetuneignore": "!/.env\n!keys/deploy\n!*.pem"})
    with pytest.warns(errors.RemoteTuneWarning):
        back = ROUTES[route]({}) - set(harmless)
    assert back == {".env", "keys/deploy", "both.pem", "notes.txt"}


def test_the_usual_files_and_a_file_that_is_named_draw_no_warning():
    programs.write(USUAL | {"key.pem": KEY})
    with warnings.catch_warnings(action="error"):
        assert project(data=["key.pem"]) == set(Data("key.pem").files()) == {"key.pem"}


def test_a_captured_word_or_path_counts_only_where_it_is_a_password():
    code = {"a.py": "import b  # for postgres", "b.py": "open('rows')", "rows": ""}
    programs.write(code | {"c.yaml": "password: postgres"})
    with pytest.warns(errors.RemoteTuneWarning, match="c.yaml holds the value of DB_PASS"):
        assert project({"DB_PASS": "postgres", "ROWS_KEY": "rows"}) == set(code)


def test_code_that_the_job_needs_is_refused_with_its_line():
    files = {"nb/train.py": "from . import (\n hub,\n)", "nb/hub.py": f"\nTOKEN = {HUB!r}"}
    programs.write({".git/HEAD": "", ".gitignore": "nb/", **files})
    refusal = r"hub\.py holds a token.*\(line 2\).*\n.*`!(nb/)?hub\.py`"
    with pytest.raises(errors.BundleError, match=refusal):
        project(folder="nb")
    with pytest.raises(errors.BundleError, match=refusal):
        files_of(Path("nb").resolve())
    os.remove("nb/train.py")
    with pytest.raises(errors.BundleError, match=refusal):
        script.submit("nb/hub.py", [], Options())


def test_a_main_script_with_a_token_runs_without_its_file(home):
    main = f"""
        import os, remotetune
        TOKEN = {HUB!r}
        print(remotetune.remote(lambda: os.listdir())())
    """
    programs.write({"main.py": main, "test_main.py": "import main", "id_rsa": KEY})
    assert programs.python("main.py") == "['test_main.py']"
    assert programs.files_holding(HUB, home) == programs.files_holding(BODY[:64], home) == []


def test_a_file_is_read_again_only_once_it_or_the_secrets_have_changed(monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    programs.write({"log": "step\n" * 100_000})
    assert project() == {"log"}
    with monkeypatch.context() as patched:
        patched.delattr(credential_files, "_by_content")
        assert project() == {"log"}
    with pytest.warns(errors.RemoteTuneWarning, match="the value of A_KEY"):
        assert project({"A_KEY": "step\nstep"}) == set()
    programs.write({"log": "step\n" * 100_000 + HUB})
    with pytest.warns(errors.RemoteTuneWarning, match="line 100001"):
        assert project() == set()


def test_a_token_is_known_within_text_and_what_resembles_one_is_not():
    starts = {"hf_": 34, "sk-": 48, "sk-proj-": 60, "ghp_": 36, "AIza": 35, "xoxb-1234567890-": 24}
    real = [start + MIXED[:length] for start, length in starts.items()]
    real += ["AKIA" + MIXED[:16].upper(), f"WANDB_API_KEY={'a1' * 20}", f"s://a:{PASSWORD}@b"]
    alike = ["hf_hub_download", f"task-{MIXED}", "AKIA" + "IOSFODNN7EXAMPLE", "a1" * 20]
    alike += ["https://me:${TOKEN_1}@b", "https://{user}:{password1}@b", "https://a.org:8080/b@2x"]
    assert [text for text in real + alike if TOKEN.search(f"x = '{text}'")] == real
