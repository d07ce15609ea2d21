"""Rehearse code for a TPU slice of two hosts on this machine's CPU.

python recipes/rehearse_a_slice.py
"""

from remotetune import context, remote


@remote(accelerator="tpu-v4-16", target="simulate")
def count_chips() -> int:
    import jax

    jax.distributed.initialize()
    print(f"Host {context().rank} has {jax.local_device_count()} chips.")
    ones = jax.numpy.ones(jax.local_device_count())
    return int(jax.pmap(lambda one: jax.lax.psum(one, "chips"), "chips")(ones)[0])


print(f"The slice has {count_chips()} chips.")
