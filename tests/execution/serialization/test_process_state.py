"""A remote call means what the local call means."""

import os
import re
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest

from remotetune import attach, context, errors, jobs, remote
from remotetune.execution.host.node.main import EXIT_SECONDS
from remotetune.execution.host.system import warm_pool
from tests import programs

SEEING = """
    import csv, decimal, logging, os, random, sys, warnings
    import numpy as np
    from numpy.random import randint
    from random import randrange
    from remotetune import remote
    import options

    logging.basicConfig(level=logging.INFO, format="{name} says {message}", style="{")
    logging.getLogger("noisy").setLevel(logging.ERROR)
    logging.getLogger("dotenv.main").setLevel(logging.DEBUG)
    warnings.filterwarnings("error", "careful")
    os.umask(0o027)
    sys.setrecursionlimit(4321)
    decimal.getcontext().prec = 3
    csv.field_size_limit(10**7)
    np.seterr(divide="raise")

    def raises(action):
        try:
            action()
        except Exception as error:
            return type(error).__name__

    @remote(keep_warm=60)
    def look():
        import dotenv
        logging.getLogger("harbour").info("hello")
        logging.getLogger("noisy").warning("unheard")
        os.umask(umask := os.umask(0))
        seen = [sys.argv, options.WORDS, umask, sys.getrecursionlimit(), csv.field_size_limit()]
        seen += [logging.getLogger("dotenv.main").level, decimal.Decimal(1) / 3]
        seen += [raises(lambda: warnings.warn("careful")), raises(lambda: np.ones(1) / 0)]
        drawn = randrange(10**9), int(randint(10**9))
        random.seed(0), np.random.seed(0)
        return seen, drawn

    calls = [look(), look(), look()]
    assert [seen for seen, _ in calls] == [look.local()[0]] * 3, calls
    assert len({number for _, drawn in calls for number in drawn}) == 6, calls
"""


@pytest.fixture(autouse=True)
def _no_worker_is_left(home):
    yield
    warm_pool.dismiss(home, with_chips=False)


def test_a_function_sees_the_callers_set_up_and_draws_fresh_numbers():
    programs.write({"main.py": SEEING, "options.py": "import sys\nWORDS = sys.argv[1:]"})
    done = subprocess.run([sys.executable, "main.py", "--lr", "3"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "harbour says hello\n" * 4)


def test_a_warm_worker_starts_each_call_as_a_cold_one_and_has_the_callers_settings():
    script = """
        import logging, os, signal, warnings
        from remotetune import remote

        @remote(keep_warm=60)
        def look_and_disturb():
            import torch
            seen = [os.umask(0o777), str(torch.get_default_dtype()), torch.is_grad_enabled()]
            seen += [logging.root.level, logging.root.handlers[:], signal.alarm(1000)]
            seen += [signal.signal(signal.SIGUSR2, signal.SIG_IGN)]
            seen += [("error", None, FutureWarning, None, 0) in warnings.filters]
            drawn = torch.rand(1).item()
            torch.manual_seed(0)
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
            logging.basicConfig(level=logging.DEBUG)
            warnings.simplefilter("error", FutureWarning)
            os.umask(0o027)
            return seen, os.getpid(), drawn

        seen, pids, drawn = zip(*(look_and_disturb() for _ in range(3)))
        assert (seen, len(set(pids)), len(set(drawn))) == ((seen[0],) * 3, 1, 3), seen
        import torch
        torch.set_default_dtype(torch.bfloat16)
        print(look_and_disturb()[0][1])
    """
    programs.write({"main.py": script})
    assert programs.python("main.py") == "torch.bfloat16"


def test_a_script_for_kinetic_runs_with_only_its_decorator_swapped():
    script = """
        import asyncio, logging, os
        import flax.serialization, flax.struct, jax
        import nest_asyncio2 as nest_asyncio
        from dotenv import load_dotenv
        from remotetune import remote

        load_dotenv()
        nest_asyncio.apply()
        logging.basicConfig(level=logging.INFO)
        jax.config.update("jax_enable_x64", True)

        NUM_TPUS = len(jax.devices())
        if NUM_TPUS == 4:
            MESH_COUNTS = (2, 2)
        else:
            MESH_COUNTS = (1, NUM_TPUS)
        MESH = [MESH_COUNTS, ("fsdp", "tp")]
        mesh = jax.make_mesh(*MESH)
        HF_TOKEN = os.environ["HF_TOKEN"]

        class State(flax.struct.PyTreeNode):
            step: int
            name: str = flax.struct.field(pytree_node=False)

        @jax.tree_util.register_pytree_node_class
        class Box:
            def tree_flatten(self):
                return [7], None
            tree_unflatten = classmethod(lambda cls, *_: cls())

        async def nested():
            return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "nested"))

        @remote(accelerator="tpu-v5litepod", capture_env_vars=["KAGGLE_*"])
        def train():
            assert jax.tree.leaves([State(3, "a"), Box()]) == [3, 7]
            assert flax.serialization.to_state_dict(State(3, "a")) == {"step": 3}
            logging.info("%s logs in with %s", os.environ["KAGGLE_USERNAME"], HF_TOKEN)
            return MESH, dict(mesh.shape), str(jax.numpy.ones(1).dtype), asyncio.run(nested())

        print(train())
    """
    token = programs.SECRET_PREFIX + os.urandom(16).hex()
    settings = f"HF_TOKEN={token}\nKAGGLE_USERNAME=someone\nREMOTETUNE_TARGET=simulate"
    programs.write({"main.py": script, ".env": settings})
    shape = "[(2, 2), ('fsdp', 'tp')], {'fsdp': 2, 'tp': 2}"
    assert programs.python("main.py") == f"({shape}, 'float64', 'nested')"
    assert "INFO:root:someone logs in with ***" in jobs()[0].logs()
    assert programs.files_holding(token, os.environ["REMOTETUNE_HOME"]) == []


def test_secrets_that_nobody_captured_are_stored_nowhere_and_come_back(home, monkeypatch):
    key, password, own = (f"k7{os.urandom(12).hex()}" for _ in range(3))
    monkeypatch.setenv("SERVICE_API_KEY", key)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--auth-token={own}"])
    plain = {"pad_token": "<|endoftext|>", "cache_key": os.urandom(16).hex()}

    def log_in(header, password, plain):
        print(header, password, sys.argv[1], *plain.values())
        return header, password, sys.argv[1]

    with pytest.warns(errors.RemoteTuneWarning) as caught:
        job = remote(log_in).submit(f"Bearer {key}", password, plain)
    assert len(caught) == 3
    assert job.result() == (f"Bearer {key}", password, f"--auth-token={own}")
    assert list(job.logs()) == [f"Bearer *** *** --auth-token=*** {' '.join(plain.values())}"]
    assert [programs.files_holding(each, home) for each in (key, password, own)] == [[]] * 3
    with warnings.catch_warnings(action="ignore"):
        assert attach(job.id).result()[:2] == (f"Bearer {key}", "***")


def test_a_key_that_the_script_spells_out_stays_here_and_rows_keep_their_shape(home):
    key = f"Zq8{os.urandom(8).hex()}"
    script = f"""
        from remotetune import remote

        @remote
        def log_in(rows, api_key="{key}"):
            print(api_key, rows[0]["secret"], rows[0]["ids"] is rows[0]["labels"])
            return rows

        ids = list(range(100))
        rows = [dict(secret="elephant", ids=ids, labels=ids)]
        assert log_in(rows) == rows
    """
    programs.write({"main.py": script})
    assert programs.python("main.py") == "*** elephant True"
    assert programs.files_holding(key, home) == []


def test_a_modules_own_handlers_neither_double_nor_vanish():
    module = """
        import logging
        (log := logging.getLogger("late")).addHandler(logging.StreamHandler())
    """
    script = """
        import logging, late
        from remotetune import remote

        def to_a_file():
            if not (log := logging.getLogger("train")).handlers:
                log.addHandler(logging.FileHandler("train.log"))
            return log

        @remote
        def work():
            import late
            late.log.warning("once")
            to_a_file().warning("filed")
            return open("train.log").read()

        to_a_file()
        print(work())
    """
    programs.write({"main.py": script, "late.py": module})
    assert programs.python("main.py") == "filed"
    assert list(jobs()[0].logs()).count("once") == 1


def test_a_job_outlasts_a_full_disk_with_a_gap_in_its_log():
    script = """
        import contextlib, os, sys, time
        from pathlib import Path
        from remotetune import remote
        os.environ["REMOTETUNE_HOME"] = os.path.abspath("home")

        @remote
        def talk(gate):
            while not gate.exists():
                print("a line " * 1000)
                time.sleep(0.01)
            return "x" * 100_000

        gate = Path("../gate").absolute()
        job = talk.submit(gate)
        next(job.logs(follow=True))
        with open("filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
            while filler.write(bytes(4096)):
                pass
        time.sleep(0.5)
        gate.touch()  # The function ends while there is no room for its value.
        time.sleep(0.5)
        os.unlink("filler")
        print(len(job.result()), list(job.logs())[-1])
    """
    programs.write({"main.py": script})
    said = programs.on_a_small_disk(8, Path("main.py").absolute())
    assert re.fullmatch("100000 remotetune: some output is missing here.*", said)


@pytest.mark.thorough
def test_a_thread_that_still_saves_is_waited_for_and_one_that_idles_is_not():
    def save(path):
        for _ in range(EXIT_SECONDS + 10):
            with path.open("ab") as file:
                file.write(bytes(2**16))
            time.sleep(1)
        time.sleep(600)

    start = remote(lambda: threading.Thread(target=save, args=[context().output_dir / "a"]).start())
    (job := start.submit()).result()
    assert (job.download() / "a").stat().st_size == (EXIT_SECONDS + 10) * 2**16
