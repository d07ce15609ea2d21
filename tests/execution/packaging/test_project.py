import os
import sys
from pathlib import Path

import pytest

from remotetune import errors, remote
from remotetune.execution.packaging import project
from tests import programs

LIST_FILES = """
    import pathlib
    from remotetune import remote

    files = remote(lambda: sorted(str(p) for p in pathlib.Path().rglob("*") if p.is_file()))()
    print(*files)
"""


def test_only_the_projects_own_files_travel():
    shipped = [
        ".env",
        "data/keep.log",
        "main.py",
        "pkg/checkpoints/__init__.py",
        "pyproject.toml",
        "tiny.pt",
    ]
    left = [
        *("a.env", "pkg/.env.local", ".git/HEAD", ".ssh/id", "env2/pyvenv.cfg", "env2/lib/a.py"),
        *(
            "checkpoints/a",
            "run/checkpoint-5/a",
            "model.safetensors",
            "a.log",
            "data/raw/a",
            "notes.md",
        ),
    ]
    rules = {
        ".gitignore": "*.log\n",
        "data/.gitignore": "raw/\n!keep.log\n",
        ".remotetuneignore": "notes.md\n!tiny.pt\n!.env\n!.git\n",
    }
    programs.write(dict.fromkeys(shipped + left, "") | rules | {"main.py": LIST_FILES})
    Path("loop").symlink_to(".")
    Path("dangling").symlink_to("nowhere")
    assert programs.python("main.py").split() == sorted([*shipped, *rules])


def test_from_the_home_folder_only_code_travels(tmp_path):
    programs.write(
        {"main.py": LIST_FILES, "pkg/__init__.py": "", "taxes/2020.pdf": "", "diary.txt": ""}
    )
    assert programs.python("main.py", env=os.environ | {"HOME": str(tmp_path)}).split() == [
        "main.py",
        "pkg/__init__.py",
    ]


def test_an_edit_misses_the_submitted_job_and_reaches_the_next_call():
    script = """
        import pathlib, time
        from remotetune import remote

        @remote
        def read(gate):
            while not gate.exists():
                time.sleep(0.01)
            import helper
            return helper.VALUE, open("../rows.txt").read()

        gate = pathlib.Path("gate").absolute()
        job = read.submit(gate)
        pathlib.Path("../src/helper.py").write_text("VALUE = 2")
        gate.touch()
        print(job.result(), read(gate))
    """
    programs.write(
        {"pyproject.toml": "", "rows.txt": "r", "src/helper.py": "VALUE = 1", "bin/main.py": script}
    )
    printed = programs.python(
        "main.py",
        cwd="bin",
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, ["../src", os.getenv("PYTHONPATH")]))},
    )
    assert printed == "(1, 'r') (2, 'r')"


def test_a_function_with_no_file_imports_the_module_beside_it():
    """As in a notebook, here in a folder that Git ignores."""
    programs.write(
        {
            ".git/HEAD": "",
            ".gitignore": "notebooks/",
            "notebooks/beside.py": "def double(x): return 2 * x",
        }
    )
    cell = "import beside; from remotetune import remote; print(remote(lambda: beside.double(4))())"
    assert programs.python("-", input=cell, cwd="notebooks") == "8"


def test_a_project_past_the_limit_is_refused_with_its_largest_files():
    with open("big.csv", "wb") as file:
        file.truncate(project.MAX_BYTES + 1)
    with pytest.raises(
        errors.BundleError, match=r"(?s)limit is 100 MiB.*100\.0 MiB  big\.csv.*Data\(path\)"
    ):
        remote(abs)(1)


def test_what_a_job_writes_beside_its_code_is_kept_and_the_rest_removed(home):
    programs.write({"untouched.txt": ""})
    job = remote(Path("model.txt").write_text).submit("weights")
    job.result()
    assert [path.name for path in home.glob("jobs/*/attempt-0/work-0/*")] == ["model.txt"]
    assert "are kept in" in next(job.logs())
    assert not Path("model.txt").exists()


def test_a_users_module_named_like_a_standard_one_does_not_break_the_launch():
    programs.write({"selectors.py": "raise SystemExit('shadowed')"})
    assert "" not in sys.path
    assert remote(abs)(-1) == 1
