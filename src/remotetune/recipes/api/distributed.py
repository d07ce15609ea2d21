"""Opens a model on all the devices of a job that it needs, for work that every rank then does."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from remotetune.env_vars import rank_and_world_size
from remotetune.recipes import engines
from remotetune.recipes.api.inference import Inference
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from remotetune.recipes.engines import sampler
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.planning.inference_fit import InferenceFit
from remotetune.recipes.training import multiprocess

T = TypeVar("T")

# Of one device. The rest is for the batch.
_SHARE_FOR_ONE = 0.8


def on_devices(
    work: Callable[[Inference], T], inference: Inference, tokens: int, rows: int
) -> T | None:
    """The main rank's result. `tokens` is as in `InferenceFit`, and `rows` are to be answered.

    On torch a model that is split generates more slowly, so one that fits a device is not. It gets
    just one device, unless there are more rows than that decodes at once.
    """
    config, engine = inference.config, inference.engine
    count, (rank, hosts) = engines.processes_on_host(engine, config), rank_and_world_size()
    is_open = engine == "torch" and count * hosts > 1 and not any(n for _, n in config.mesh)
    if is_open and _fit(inference, SINGLE_PROCESS, tokens).has_room(_SHARE_FOR_ONE):
        if rows <= sampler.LARGE.rows:
            return None if rank else work(inference)
        inference = dataclasses.replace(
            inference, config=config.changed({"mesh.dp": count * hosts})
        )
    on_rank = functools.partial(_on_rank, work, inference, tokens)
    return multiprocess.on_each_device(on_rank, count) if count > 1 else on_rank(None)


def _on_rank(
    work: Callable[[Inference], T], inference: Inference, tokens: int, rendezvous: Path | None
) -> T:
    with quiet(inference.config.verbose), contextlib.ExitStack() as stack:
        group = engines.join(inference.engine, inference.config.device, rendezvous)
        if not group.is_main:
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        _fit(inference, group, tokens).check()
        return work(dataclasses.replace(inference, group=group))


def _fit(inference: Inference, group: ProcessGroup, tokens: int) -> InferenceFit:
    parts = inference.engine, inference.model, inference.config
    return InferenceFit(*parts, engines.device_spec(*parts, group), tokens)
