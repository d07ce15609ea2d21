"""What travels is what Git would add."""

import os
import subprocess
from pathlib import Path

import pytest

from remotetune.execution.packaging import project
from tests import programs

NAMES = [
    f"{folder}{name}"
    for folder in ("", "data/", "data/raw/", "Docs/", "sub/")
    for name in ("a.user", "b.user", "a.info", "b.info", "c.info", "A.LOG", "a.log", "keep", "top")
]
USER = "*.user\n/top\nb.info\n"
INFO = "*.info\n!b.user\n!b.info\ndocs/\n"
OWN = {
    ".gitignore": "!c.info\n*.log  \n!data/\n/sub/**\n!/sub/keep\nkeep/\n",
    "data/.gitignore": "b.user\n!raw\n!/a.log\n",
}


def git(*words, cwd="."):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    done = subprocess.run(["git", *who, *words], cwd=cwd, capture_output=True, check=True)
    return done.stdout.decode()


def added(folder):
    return set(git("ls-files", "--others", "--exclude-standard", cwd=folder).split())


def shipped(folder):
    return set(project.files_of(Path(folder).resolve()))


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    git("init", "repo")
    programs.write({"me/.config/git/ignore": USER, "repo/.git/info/exclude": INFO})
    programs.write(dict.fromkeys(NAMES, "") | OWN, "repo")


def test_each_source_of_rules_has_the_rank_that_git_gives_it(monkeypatch):
    seen = []

    def compare():
        assert shipped("repo") == added("repo") not in seen
        assert shipped("repo/data") == added("repo/data")
        seen.append(added("repo"))

    compare()
    programs.write({"xdg/git/ignore": "a.user"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("xdg").resolve()))
    compare()
    included = {"me/more": "[core]\nexcludesFile = ~/mine", "me/mine": "keep"}
    programs.write({"me/.gitconfig": "[include]\npath = more", **included})
    compare()
    git("config", "core.ignoreCase", "true", cwd="repo")
    compare()
    git("config", "core.excludesFile", "", cwd="repo")
    compare()


def test_a_linked_work_tree_and_a_submodule_have_the_rules_of_their_own_repository():
    git("commit", "--allow-empty", "-m", "start", cwd="repo")
    git("worktree", "add", "../linked", cwd="repo")
    git("init", "--separate-git-dir", "modules", "linked/inner")
    programs.write({"modules/info/exclude": "keep", "linked/inner/.git": "gitdir: ../../modules"})
    for folder in ("linked", "linked/inner"):
        programs.write(dict.fromkeys(NAMES, ""), folder)
    inner = {f"inner/{name}" for name in added("linked/inner")}
    assert shipped("linked") == added("linked") - {"inner/"} | inner
    assert shipped("linked/inner") == added("linked/inner")


def test_without_git_its_usual_files_are_still_read(monkeypatch):
    expected = added("repo")
    monkeypatch.setenv("PATH", "")
    assert shipped("repo") == expected
