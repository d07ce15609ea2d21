import subprocess
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from remotetune import errors, remote
from remotetune.execution.host.node import installer
from remotetune.execution.jobs.protocol import Packages
from remotetune.execution.packaging import versions
from remotetune.execution.packaging.requirements import Requirements
from remotetune.execution.packaging.uv_config import name_in
from remotetune.execution.storage import digests
from tests import programs


def read(source=None):
    return Requirements(source, Path.cwd(), lambda files: digests.digest(digests.manifest(files)))


def choose(source, extras=(), kind="cpu", secrets=None):
    return versions.choose(read(source), extras, kind, secrets or {})


def test_pyproject_comes_before_requirements_txt_unless_it_lists_nothing():
    programs.write({"requirements.txt": "six", "pyproject.toml": "[tool.ruff]"})
    assert read().lines == ["six"]
    programs.write({"pyproject.toml": '[project]\nname = "a"\ndependencies = ["rich>=13"]'})
    assert (read().lines, read([]).lines, read("requirements.txt").lines) == (
        ["rich>=13"],
        [],
        ["six"],
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_pip_reads_it(encoding):
    text = (
        "# tools\r\n--extra-index-url https://example.org/simple\r\n-r more/base.txt\r\n"
        "six==1.16.0 \\\r\n  --hash=sha256:ab  # pinned\r\n\r\n-c pins.txt\r\n"
        "a @ git+https://example.org/a.git#subdirectory=b\r\nb; sys_platform == 'win32'\r\n"
    )
    Path("requirements.txt").write_text(text, encoding, newline="")
    programs.write({"more/base.txt": "rich\n-r ../requirements.txt", "pins.txt": "rich<14"})
    found = read()
    assert [" ".join(line.split()) for line in found.lines] == [
        "--extra-index-url https://example.org/simple",
        "rich",
        "six==1.16.0 --hash=sha256:ab",
        "a @ git+https://example.org/a.git#subdirectory=b",
        "b; sys_platform == 'win32'",
    ]
    assert found.constraints == ["rich<14"]


@pytest.mark.parametrize(
    "line",
    [
        "remotetune[torch]",
        "RemoteTune[torch]>=0.1",
        "remotetune[torch] @ git+https://example.org/me/remotetune.git",
        "-e git+https://example.org/me/fork.git#egg=remotetune[torch]",
        "wheels/remotetune-0.1.0-py3-none-any.whl[torch]",
        f"-e {Path(__file__).parents[3]}[torch]",
    ],
)
def test_remotetune_is_never_asked_of_an_index_and_its_extras_are(line):
    lines = choose([line]).lines
    assert (any("remotetune" in each.lower() for each in lines), lines) == (
        False,
        choose(["remotetune[torch]"]).lines,
    )
    assert {"peft", "trl"} <= {name_in(each) for each in lines}


def test_the_project_itself_stands_for_its_dependencies():
    project = """
        [project]
        name = "my_app"
        dependencies = ["six", "private", "forked[x]"]
        optional-dependencies = {gpu = ["my-app[fast]"], fast = ["rich"], unused = ["no"]}
        [tool.uv]
        index = [{name = "ours", url = "https://example.org/simple"}]
        sources.private = {index = "ours"}
        sources.forked = {git = "https://example.org/f", tag = "v1"}
    """
    programs.write({"pyproject.toml": project})
    found = read(["-e .[gpu]"])
    assert (found.content, found.lines) == (
        [],
        ["six", "private", "forked[x] @ git+https://example.org/f@v1", "rich"],
    )


def test_uvs_own_tables_mean_on_the_host_what_they_mean_to_uv():
    def publish(index, name):
        wheel = Path(index, name, f"{name}-0.1-py3-none-any.whl")
        programs.write({"index.html": f'<a href="{wheel.name}">{wheel.name}</a>'}, wheel.parent)
        with zipfile.ZipFile(wheel, "w") as files:
            files.writestr(f"{name}.py", f"INDEX = {index!r}")
            described = f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\nRequires-Dist: six<1"
            files.writestr(f"{name}-0.1.dist-info/METADATA", described)
            files.writestr(f"{name}-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
            files.writestr(f"{name}-0.1.dist-info/RECORD", "")

    # As PyTorch's index does, the explicit one holds old copies of other packages.
    for index, names in {"builds": ["iniconfig", "six"], "company": ["our_own"]}.items():
        for name in names:
            publish(index, name)
    Path("company/our_own").rename("company/our-own")
    project = f"""
        [project]
        name = "app"
        dependencies = ["iniconfig", "our-own"]
        [tool.uv]
        override-dependencies = ["six==1.16.0"]
        index = [
            {{name = "builds", url = "{Path.cwd().as_uri()}/builds", explicit = true}},
            {{name = "company", url = "{Path.cwd().as_uri()}/company"}},
        ]
        sources.iniconfig = [
            {{index = "company", marker = "sys_platform == 'win32'"}},
            {{index = "builds", marker = "sys_platform != 'win32'"}},
        ]
    """
    programs.write({"pyproject.toml": project})

    @remote(requirements="pyproject.toml")
    def look():
        import iniconfig
        import our_own
        import six

        return iniconfig.INDEX, our_own.INDEX, six.__version__

    assert look() == ("builds", "company", "1.16.0")


def test_a_local_wheel_travels_and_its_content_decides_the_environment():
    programs.write({"my wheels/a-1-py3-none-any.whl": "one"})
    lines = ["my wheels/a-1-py3-none-any.whl", "-f 'my wheels'"]
    before = choose(lines)
    assert [line.count(Packages.STAGED) for line in before.lines if "file:" in line] == [1, 1]
    programs.write({"my wheels/a-1-py3-none-any.whl": "two"})
    assert choose(lines).digest != before.digest


def test_the_hash_follows_the_packages_and_the_kind_but_not_their_order():
    assert choose(["six", "rich"]).digest == choose(["rich", "six", "six"]).digest
    others = [
        choose(["six"]),
        choose(["six"], kind="gpu"),
        choose(["six"], ["jax"]),
        choose(["six<2"]),
    ]
    assert len({each.digest for each in others}) == 4


def test_the_versions_installed_here_are_preferred_unless_ruled_out():
    preferred = choose(["iniconfig", "numpy<2.1"], ["torch"]).preferred
    assert (preferred["iniconfig"], "numpy" in preferred) == (version("iniconfig"), False)
    assert preferred["torch"] == version("torch").partition("+")[0]


def on_a_host(chosen):
    """The version of transformers that a host would install."""
    found = {}

    def attempt(pins):
        try:
            found.update(programs.resolved(chosen.lines, pins))
        except subprocess.CalledProcessError as error:
            return error.stderr
        return ""

    assert installer.preferring(chosen, attempt) == ""
    return found["transformers"]


@pytest.mark.jax
def test_a_run_on_torch_gets_the_newest_transformers_though_tunix_holds_it_back_here():
    newest = programs.resolved(["transformers"])["transformers"]
    assert on_a_host(choose([], ["torch"])) == newest
    # A function may be given transformers' own objects.
    assert on_a_host(choose(["remotetune[torch]"])) == version("transformers")


def test_a_run_on_jax_gives_up_the_callers_transformers_if_tunix_forbids_it():
    chosen = choose([], ["jax"])
    held_back = on_a_host(chosen)
    chosen.preferred["transformers"] = programs.resolved(["transformers"])["transformers"]
    assert on_a_host(chosen) == held_back


def test_a_secret_in_a_requirement_is_not_stored():
    chosen = choose(
        ["a @ git+https://me:hunter22@example.org/a"], secrets={"GIT_TOKEN": "hunter22"}
    )
    assert "a @ git+https://me:${GIT_TOKEN}@example.org/a" in chosen.lines


@pytest.mark.parametrize(
    ("requirements", "message"),
    [
        ("numpy", "a file, or a list"),
        (["numpy=2"], "not a requirement"),
        (["./missing"], "does not exist"),
        (["remotetune[troch]"], "Did you mean 'torch'"),
        ({"numpy": "2"}, "must be a list or a file"),
    ],
)
def test_requirements_that_cannot_be_read_are_refused_here(requirements, message):
    with pytest.raises(errors.ConfigError, match=message):
        remote(abs, requirements=requirements)(1)
