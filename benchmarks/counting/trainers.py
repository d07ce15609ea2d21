"""The torch engine and a plain PEFT loop, each as a microbatch and an optimizer step."""

from typing import Any, Protocol

import numpy as np
import peft
import torch
import transformers

from remotetune.recipes.data.packing import pack
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines.base import EngineSetup, Loss
from remotetune.recipes.engines.torch.engine import TorchEngine
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks.base import weighted_nll


class Trainer(Protocol):
    def __init__(self, run: RunSpec, ranks: int, tokens: int, learned: int) -> None:
        """Each rank takes one row of `tokens`, and learns the last `learned` of them."""

    def forward_backward(self) -> None: ...

    def optim_step(self) -> None: ...


class Ours:
    def __init__(self, run: RunSpec, ranks: int, tokens: int, learned: int) -> None:
        config = run.config

        def make_adapter(targets: LoraTargets) -> Adapter | None:
            return Adapter.new(config.lora, targets, config.seed) if config.lora.rank else None

        group = ProcessGroup(0, ranks, lambda vector: vector, lambda value: value)
        self.engine = TorchEngine(EngineSetup(run.model, make_adapter, config, (), group))
        row = Example.of_ids([1] * (tokens + 1), learned_from=tokens + 1 - learned)
        self._group = [*pack([row], "tree", tokens)] * self.engine.mesh.dp_size

    def forward_backward(self) -> None:
        loss = Loss(weighted_nll, np.ones((1, 1), np.float32))
        self.engine.forward_backward([self._group], loss)

    def optim_step(self) -> None:
        self.engine.gradient_norm()
        self.engine.optim_step(1e-4, 0.5)


class PeftLike:
    """transformers, PEFT and bitsandbytes as they come, and FSDP with a mixed-precision policy."""

    def __init__(self, run: RunSpec, ranks: int, tokens: int, learned: int) -> None:
        config, lora = run.config, run.config.lora
        self._dtype = dtype = getattr(torch, config.model.dtype)
        arguments: dict[str, Any] = {"dtype": dtype if lora.rank else torch.float32}
        if config.model.quantize == "nf4":
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                bnb_4bit_quant_storage=dtype if ranks > 1 else torch.uint8,
            )
        network = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, **arguments)
        layers = network.get_decoder().layers
        if config.train.gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        if lora.rank:
            adapter = peft.LoraConfig(
                r=lora.rank,
                lora_alpha=lora.resolved_alpha,
                lora_dropout=lora.dropout,
                target_modules=list(run.adapted(config)),
            )
            network = peft.get_peft_model(network, adapter)
        if ranks > 1:
            from torch.distributed import fsdp

            mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
            policy = fsdp.MixedPrecisionPolicy(dtype, torch.float32)
            for unit in (*layers, network):
                fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.network = network.train()
        trained = [x for x in network.parameters() if x.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, fused=True)
        self._ids = torch.ones(1, tokens, dtype=torch.int64)
        self._labels = self._ids.masked_fill(torch.arange(tokens) < tokens - learned, -100)

    def forward_backward(self) -> None:
        with torch.autocast("cpu", self._dtype, enabled=self._dtype != torch.float32):
            loss = self.network(
                input_ids=self._ids,
                attention_mask=torch.ones_like(self._ids),
                labels=self._labels,
                use_cache=False,
            ).loss
        loss.backward()

    def optim_step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
