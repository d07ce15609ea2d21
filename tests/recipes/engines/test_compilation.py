import collections
import json

import pytest

from tests import programs, tiny

PROGRAM = """
import json, logging, sys
sys.modules["torch"] = None  # transformers would take seconds to import it.
import jax
from remotetune import recipes

compiled, events = [], []

def note(record):
    if record.getMessage().startswith("Compiling "):
        compiled.append(record.getMessage().partition(". Argument mapping")[0])

logging.getLogger("jax._src.interpreters.pxla").addFilter(note)
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
with jax.log_compiles():
    recipes.sft(
        model=sys.argv[1],
        data={"path": "a.jsonl", "eval": 0.2},
        train={"steps": 12, "batch_size": 3, "eval_every": 4},
        sample_tokens=2,
        engine="jax",
        verbose=True,
        output=sys.argv[2],
    )
trainers = "tunix.sft.peft_trainer" in sys.modules
if sys.argv[2] == "second":
    from tunix import PeftTrainer
print(json.dumps([compiled, events.count("cache_misses"), events.count("cache_hits"), trainers]))
"""


@pytest.mark.long
@pytest.mark.jax
def test_no_shape_compiles_twice_in_a_run_or_in_the_next(checkpoint, home, monkeypatch):
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        monkeypatch.delenv(name)
    tiny.write_rows("a.jsonl", tiny.ORDERS[:25])
    first, second = (
        json.loads(programs.python("-c", PROGRAM, checkpoint("llama"), output))
        for output in ("first", "second")
    )
    compiled, misses, _, has_trainers = first
    ours = [text for text in compiled if text.startswith("Compiling jit(_")]
    assert [text for text, count in collections.Counter(ours).items() if count > 1] == []
    assert 2 <= sum("_add_gradient" in text for text in ours) <= 3
    assert misses > 0 and not has_trainers
    assert second[1] == 0 and second[2] >= misses
    assert any((home / "cache" / "xla").rglob("*_add_gradient*"))
