import graphlib
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import remotetune
from remotetune import errors
from tests import programs

ROOT = Path(__file__).parents[1]


def test_the_public_names_are_all_there():
    assert [getattr(remotetune, name) is not None for name in remotetune.__all__] == [True] * 26
    public = "remote run_tuning Job attach jobs context Data recipes compare"
    assert set(public.split()) < set(dir(remotetune))
    names = "sft dpo classify sample evaluate merge export predict push build_mesh load_model"
    names += " load_tokenizer apply_lora save_adapter memory_usage"
    assert all(inspect.isfunction(getattr(remotetune.recipes, name)) for name in names.split())


@pytest.mark.parametrize(
    "kind",
    [
        kind
        for _, kind in inspect.getmembers(errors, inspect.isclass)
        if issubclass(kind, Exception) and not issubclass(kind, Warning)
    ],
)
def test_every_error_pickles(kind):
    error = pickle.loads(pickle.dumps(kind("why")))
    assert (type(error), str(error), isinstance(error, remotetune.RemoteTuneError)) == (
        kind,
        "why",
        True,
    )


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("remotetune", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    del imports["remotetune"]  # It names the public objects for type checkers.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_importing_loads_nothing_else():
    code = "import sys; old = set(sys.modules); import remotetune; print(*set(sys.modules) - old)"
    loaded = set(programs.python("-c", code).split())
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "remotetune",
        "remotetune.lazy_names",
        "remotetune.version",
    }


def test_a_worker_starts_without_the_libraries_that_only_a_caller_needs():
    code = "import sys, remotetune.execution.host.worker.main; print(*sys.modules)"
    assert not {"dotenv", "pathspec", "pydantic"} & set(programs.python("-c", code).split())


def test_what_runs_before_an_environment_exists_needs_only_the_standard_library():
    names = ["agent.main", "node.main", "supervisor.main", "supervisor.slurm_submit"]
    names += ["supervisor.allocators.slurm", "supervisor.allocators.ray"]
    imports = ", ".join(f"remotetune.execution.host.{name}" for name in names)
    code = f"import {imports}, importlib.util; print(importlib.util.find_spec('cloudpickle'))"
    assert programs.python("-S", "-c", code, cwd=ROOT / "src") == "None"


def test_a_wheel_with_the_core_alone_runs_functions_and_names_the_missing_extra():
    interpreter = programs.core_only_python(newest=True)
    code = (
        "from importlib.util import find_spec; from remotetune import remote\n"
        "print(remote(lambda: [n for n in ('torch', 'jax', 'transformers') if find_spec(n)])())"
    )
    assert programs.python("-c", code, interpreter=interpreter) == "[]"
    # Getting as far as the engine means that the packaged example has been read.
    done = subprocess.run(["core/bin/remotetune", "tune"], capture_output=True, text=True)
    assert (done.returncode, "remotetune[torch]" in done.stderr) == (2, True)
    done = subprocess.run(["core/bin/remotetune", "plan", "--json"], capture_output=True)
    assert json.loads(done.stdout)["tokens"] == remotetune.plan().tokens > 0
    done = subprocess.run(["core/bin/remotetune", "doctor", "gke://a/b/c"], capture_output=True)
    assert (done.returncode, b"remotetune[gke]" in done.stderr) == (2, True)
    assert list(Path("core").glob("lib/*/site-packages/remotetune/py.typed"))


@pytest.mark.parametrize("constraints", ["", "constraints.txt"], ids=["pip", "make demo"])
def test_the_torch_extra_resolves_to_the_newest_transformers(constraints):
    pins = (ROOT / constraints).read_text().splitlines() if constraints else []
    newest = programs.resolved(["transformers"])["transformers"]
    assert programs.resolved([f"{ROOT}[torch]"], pins)["transformers"] == newest


@pytest.mark.parametrize("extras", ["jax,torch", "all"])
def test_both_engines_resolve_together_on_python_3_11(extras):
    assert programs.resolved([f"{ROOT}[{extras}]"]).keys() > {"google-tunix", "peft"}


def test_type_checkers_see_the_functions_own_signature():
    program = """
        from remotetune import remote

        @remote(accelerator="cpu")
        def train(rate: float) -> str: return ""

        class Tuner:
            @remote
            def fit(self, steps: int) -> bytes: return b""

        reveal_type(train.submit(1.0).result())
        reveal_type(Tuner().fit(1))
        train("fast")
    """
    programs.write({"program.py": program})
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--config-file",
        ROOT / "pyproject.toml",
        "--cache-dir",
        ROOT / ".mypy_cache",
        "program.py",
    ]
    said = subprocess.run(command, capture_output=True, text=True).stdout.replace("builtins.", "")
    assert ['"str"' in said.splitlines()[0], '"bytes"' in said.splitlines()[1]] == [True, True]
    assert 'incompatible type "str"; expected "float"' in said
