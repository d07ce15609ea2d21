"""Drives Tunix's sampler with token ids."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from remotetune.recipes.data.packing import rounded
from remotetune.recipes.engines.base import Sampling
from remotetune.recipes.engines.jax.decoder import Decoder
from remotetune.recipes.engines.jax.tunix_imports import sampler


class _Ids:
    """Takes the place of the tokenizer, since prompts are tokens already.

    The sampler would add a second start token. It also masks every pad token, and where that is
    the end token too, the prompt's turns would lose their ends. So pad with an id of no token.
    """

    def encode(self, ids: list[int]) -> list[int]:
        return ids

    def decode(self, ids: list[int]) -> str:
        return ""

    def pad_id(self) -> int:
        return -1

    def bos_id(self) -> None:
        return None

    def eos_id(self) -> None:
        return None


class _Sampler(sampler.Sampler):
    """Tunix decodes in one compiled loop, which shows no token before it has ended."""

    _compiled_decode_fn: Callable[[Any, Any], Any]
    watch: Callable[[list[list[int]]], Sequence[bool]] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._decode_at_once = self._compiled_decode_fn
        self._compiled_decode_fn = self._decode
        self._step = jax.jit(self._sample_step, donate_argnums=1)

    def _decode(self, parameters: Any, state: Any) -> Any:
        if not self.watch:
            return self._decode_at_once(parameters, state)
        start = int(state.num_input_tokens)
        while True:
            tokens, done, last = jax.device_get(
                (state.token_buffer, state.done, state.decoding_step)
            )
            done = done | self.watch(tokens[:, start : last + 1].tolist())
            if done.all() or last + 1 == tokens.shape[1]:
                return state
            state = self._step(parameters, state)


class TokenSampler:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        # A sampler keeps its compiled functions, with the end tokens built into them.
        self._samplers: dict[tuple[int, ...], Any] = {}

    def generate(
        self, trained: nnx.State, prompts: Sequence[list[int]], sampling: Sampling
    ) -> list[list[int]]:
        arch = self._decoder.config
        longest = rounded(max(map(len, prompts)))
        size = longest + sampling.max_new_tokens
        # Samplers hold the decoder's own variables, so they see this update.
        nnx.update(self._decoder, trained)
        key = (size, *sampling.end_tokens)
        if key not in self._samplers:
            # It reads only the size, since the decoder makes its own cache.
            cache = sampler.CacheConfig(size, num_layers=0, num_kv_heads=0, head_dim=0)
            self._samplers[key] = _Sampler(self._decoder, _Ids(), cache)
        self._samplers[key].watch = sampling.watch
        output = self._samplers[key](
            list(prompts),
            max_generation_steps=sampling.max_new_tokens,
            max_prompt_length=longest,
            eos_tokens=sampling.end_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p if sampling.temperature else None,  # None selects greedy.
            top_k=sampling.top_k and min(sampling.top_k, arch.vocabulary),
            seed=sampling.seed,
        )
        return [tokens[tokens >= 0].tolist() for tokens in map(np.asarray, output.tokens)]
