"""A member of a uv workspace comes from the workspace, as it does for uv."""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import uv

from remotetune import errors
from remotetune.execution.host.node.installer import Installer
from remotetune.execution.jobs.protocol import EnvVars, Packages
from remotetune.execution.packaging.requirements import Requirements
from remotetune.execution.storage import digests
from remotetune.execution.storage.blob_store import BlobStore
from remotetune.execution.targets.gke import images
from tests import programs

# It builds a package with nothing from an index.
BACKEND = """
    import tomllib, zipfile

    def build_wheel(folder, config_settings=None, metadata_directory=None):
        project = tomllib.load(open("pyproject.toml", "rb"))["project"]
        lines = ["Metadata-Version: 2.1", f"Name: {project['name']}", "Version: 7"]
        lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
        for extra, needs in project.get("optional-dependencies", {}).items():
            lines += [f"Provides-Extra: {extra}"]
            lines += [f"Requires-Dist: {each}; extra == '{extra}'" for each in needs]
        stem = f"{project['name']}-7"
        with zipfile.ZipFile(f"{folder}/{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\\n".join(lines))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return f"{stem}-py3-none-any.whl"
"""


def package(folder, needs=(), more="", name=None):
    text = f"""
        build-system = {{requires = [], build-backend = "backend", backend-path = ["."]}}
        [project]
        name = "{name or Path(folder).name}"
        version = "7"
        dependencies = {json.dumps(needs)}
        {more}
    """
    programs.write({"pyproject.toml": text, "backend.py": BACKEND}, folder)


def read(root, source=None):
    staged = {}

    def stage(files):
        copy = Path(tempfile.mkdtemp(dir=".", prefix=".staged-"), "files").absolute()
        digests.copy(files, copy)
        staged[digest := digests.digest(digests.manifest(files))] = digests.everything(copy)
        return digest

    return Requirements(source, Path(root), stage), staged


def names(root, source=None):
    found, staged = read(root, source)
    tables = (tomllib.loads(files["pyproject.toml"].read_text()) for files in staged.values())
    plain = [line for line in found.lines if Packages.STAGED not in line]
    return sorted(table["project"]["name"] for table in tables), plain


def test_a_host_installs_what_uv_installs_here(home, monkeypatch):
    root = """
        [tool.uv]
        workspace = {members = ["app", "libs/*"], exclude = ["libs/old"]}
        override-dependencies = ["unwanted; python_version < '3'", "six"]
        [tool.uv.sources]
        six = {workspace = true}
        idna = {workspace = true}
        gathers = {workspace = true}
        windows = {workspace = true}
        attrs = {path = "vendor/attrs"}
        rich = {path = "nowhere"}
    """
    programs.write({"repo/pyproject.toml": root})
    package("repo/app", ["idna[more]", "windows; sys_platform == 'win32'", "gathers"])
    extras = "optional-dependencies = {more = ['idna[most]'], most = ['rich'], no = ['windows']}"
    own = "[tool.uv.sources]\nrich = {path = '../../../outside/rich'}\nsix = {workspace = true}"
    package("repo/libs/idna", ["six", "unwanted"], f"{extras}\n{own}")
    package("repo/libs/six", ["idna"])
    package("repo/libs/gathers", ["attrs"], "[tool.uv]\npackage = false")
    package("repo/libs/windows", ["colorama"], "[tool.uv.sources]\ncolorama.path = '../old'")
    package("repo/libs/old", name="colorama")
    package("repo/vendor/attrs")
    package("outside/rich", ["deep"], "[tool.uv.sources]\ndeep = {path = '../deep'}")
    package("outside/deep")
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(home / "uv"), "UV_COMPILE_BYTECODE": "0"}
    sync = ["sync", "--python", sys.executable, "--no-editable", "--no-install-project"]
    subprocess.run([uv.find_uv_bin(), *sync], cwd="repo/app", env=offline, check=True)

    found, staged = read("repo/app")
    for digest, files in staged.items():
        digests.copy(files, home / digest)
    monkeypatch.setattr(BlobStore, "folder", lambda self, digest: home / digest)
    python = "{}.{}".format(*sys.version_info)
    wanted = Packages(python, "cpu", found.lines, [], {}, found.content, found.uv.text())
    host = Installer(home, wanted, EnvVars({}, {}), offline | {"REMOTETUNE_UV": uv.find_uv_bin()})
    assert host.wait(120)
    here, there = (
        sorted(path.stem for path in folder.glob("lib/*/*/*.dist-info"))
        for folder in (Path("repo/.venv"), host.folder)
    )
    assert there == here == ["attrs-7", "deep-7", "idna-7", "rich-7", "six-7"]


def test_a_member_that_only_a_third_party_needs_does_not_come_from_an_index(home, monkeypatch):
    def install():
        found, staged = read("repo/app")
        folders = {digest: files["backend.py"].parent for digest, files in staged.items()}
        monkeypatch.setattr(BlobStore, "folder", lambda self, digest: folders[digest])
        python = "{}.{}".format(*sys.version_info)
        wanted = Packages(python, "cpu", found.lines, found.constraints, {}, found.content)
        host = Installer(home, wanted, EnvVars({}, {}), environ)
        assert host.wait(120)
        return {path.parts[-2] for path in host.folder.glob("lib/*/*/*/direct_url.json")}

    environ = {"REMOTETUNE_UV": uv.find_uv_bin(), "UV_FIND_LINKS": str(Path("index").absolute())}
    environ |= {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(home / "uv"), "UV_COMPILE_BYTECODE": "0"}
    for name, needs in (("plugin", ["lib"]), ("lib", [])):
        package("index", needs, name=name)
        programs.python("-Bc", "import backend; backend.build_wheel('.')", cwd="index")
    programs.write({"repo/pyproject.toml": "tool.uv.workspace.members = ['*']"})
    package("repo/lib")
    package("repo/unused")
    package("repo/app", ["plugin"])
    with pytest.raises(errors.InstallError, match=r"(?s)needs lib, which is a member.*\n  Add lib"):
        install()
    package("repo/app", ["plugin", "lib"])
    assert install() == {"lib-7.dist-info"}


def test_an_unsent_member_does_not_keep_packages_out_of_an_image(monkeypatch):
    programs.write({"pyproject.toml": "tool.uv.workspace.members = ['app', 'lib']"})
    package("app", ["six"])
    package("lib")
    found, _ = read("app")
    monkeypatch.setattr(images, "_resolved", lambda packages: {"six": "1"})
    wanted = Packages("3.11", "cpu", found.lines, found.constraints, {}, [])
    assert (len(found.constraints), images._to_build_in(wanted)) == (1, ["six"])


def test_a_rewritten_pyproject_is_not_kept(home):
    package("lib", ["remotetune"])
    [files] = read(".", ["./lib"])[1].values()
    assert "remotetune" not in files["pyproject.toml"].read_text()
    assert digests.entries(home) == []


def test_a_member_has_the_roots_settings_and_another_project_does_not():
    root = """
        [tool.uv]
        workspace = {members = ["*"], exclude = ["apart"]}
        constraint-dependencies = ["six<2"]
        index = [{name = "ours", url = "https://example.org/ours"}]
        sources.private = {index = "ours"}
    """
    programs.write({"pyproject.toml": root})
    package("app", ["private", "lib"], "[tool.uv]\nconstraint-dependencies = ['ignored']")
    index = "index = [{name = 'its', url = 'https://example.org/its'}]"
    package("lib", ["b", "remotetune[jax]"], f"[tool.uv]\n{index}\nsources.b.index = 'its'")
    package("apart", ["private", "lib"])
    found, staged = read("app")
    settings = tomllib.loads(found.uv.text())["tool"]["uv"]
    assert settings["constraint-dependencies"] == ["six<2"]
    assert settings["sources"] == {"private": [{"index": "ours"}], "b": [{"index": "its"}]}
    assert [index.get("explicit") for index in settings["index"]] == [None, True]
    [files] = staged.values()
    assert ("remotetune" in files["pyproject.toml"].read_text()) is False
    assert found.own_extras == {"jax"}
    assert (read("apart")[0].uv.text(), names("apart")) == ("", ([], ["private", "lib"]))


def test_a_member_is_not_left_to_an_index_however_it_is_asked_for():
    programs.write({"pyproject.toml": "tool.uv.workspace.members = ['app', 'lib']"})
    package("app", ["lib"])
    package("lib")
    assert names("app", ["Lib>=1", "six"]) == (["lib"], ["six"])
    assert names(".") == (["app", "lib"], [])
    package("lib", ["app"])
    assert names("app") == (["app", "lib"], [])
    package("app", ["gone"], "[tool.uv.sources]\ngone = {workspace = true}")
    with pytest.raises(errors.ConfigError, match="takes gone from a workspace that has no such"):
        read("app")
    package("app", ["lib"])
    built = "build-system.requires = ['app']\ntool.uv.sources.app.workspace = true"
    programs.write({"lib/pyproject.toml": f"project.name = 'lib'\n{built}"})
    with pytest.raises(errors.ConfigError, match="is built with app"):
        read("app")
