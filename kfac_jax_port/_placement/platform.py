"""The kind of device that a computation runs on."""

import jax


def default_platform() -> str:
    """Returns "cpu", "gpu" or "tpu". Unlike `jax.default_backend`, it follows `jax.default_device`."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform
