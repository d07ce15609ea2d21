"""What a user's script defines behaves in the job as it does at home."""

import subprocess
import sys

from tests import programs


def run(script, **files):
    programs.write({"main.py": script, **files})
    return programs.python("main.py")


def test_plain_pickle_and_process_pools_find_the_scripts_definitions():
    script = """
        import dataclasses, enum, functools, multiprocessing
        from remotetune import remote

        class Kind(enum.Enum):
            ODD = 1

        @dataclasses.dataclass
        class Term:
            value: int
            kind: Kind

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def term(n):
            return Term(fibonacci(n), Kind.ODD)

        @remote(timeout=60)
        def terms():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(term, [10, 80])

        print(terms() == [term(10), term(80)])
    """
    assert run(script) == "True"


def test_a_class_that_comes_back_still_reads_the_callers_globals():
    script = """
        from remotetune import remote

        SCALE = 1

        class Model:
            def scale(self):
                return SCALE

        model = remote(lambda model: model)(Model())
        SCALE = 2
        print(model.scale(), remote(model.scale)())
    """
    assert run(script) == "2 2"


def test_the_scripts_own_path_leads_into_the_snapshot():
    script = """
        import pathlib, time
        from remotetune import remote

        @remote
        def read(gate):
            while not gate.exists():
                time.sleep(0.01)
            return pathlib.Path(__file__).with_name("notes").read_text()

        job = read.submit(pathlib.Path("gate").absolute())
        pathlib.Path("notes").write_text("edited")
        pathlib.Path("gate").touch()
        print(job.result())
    """
    assert run(script, notes="original") == "original"


def test_a_module_that_calls_at_import_does_not_start_jobs_without_end(home):
    module = """
        from remotetune import remote

        def helper():
            return 1

        remote(lambda: helper(), timeout=20)()
    """
    programs.write({"experiment.py": module})
    done = subprocess.run(
        [sys.executable, "-c", "import experiment"], capture_output=True, text=True
    )
    assert "__name__ == '__main__'" in done.stderr
    assert len(list(home.glob("jobs/*"))) == 1


def test_a_relative_path_outside_the_project_never_reads_the_projects_file():
    script = "from remotetune import remote; remote(lambda: open('in.txt').read())()"
    programs.write({"project/main.py": script, "project/in.txt": "wrong", "run/in.txt": "meant"})
    done = subprocess.run(
        [sys.executable, "../project/main.py"], cwd="run", capture_output=True, text=True
    )
    assert ("FileNotFoundError" in done.stderr, "Data(path)" in done.stderr) == (True, True)
