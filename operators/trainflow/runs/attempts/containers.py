"""How a job enters the model's image on a cluster with `container`. Pure."""

from collections.abc import Iterable

from trainflow.agent.protocol.environments import Container
from trainflow.spec.config import Config

_DEVICE_FLAGS = {
    "gpu": ["--nv"],
    "nvidia.com/gpu": ["--nv"],
    "dcu": ["--rocm"],
    "amd.com/gpu": ["--rocm"],
    "npu": ["--bind", "/usr/local/Ascend/driver"],
}


def container_of(config: Config, in_place: Iterable[str] = (), for_building: bool = False) -> Container | None:
    """What an agent puts before each process. None if there is no container, or the agent is inside it."""
    container, image, devices = config.container, config.model.image, config.model.resources.devices
    if not (container and image) or container.kind == "pyxis":
        return None
    mounts = container.mounts(config.cluster.root, *in_place, None if for_building else config.cluster.scratch)
    if container.kind == "enroot":
        return Container(
            [container.runtime, "start", *(f"--mount={each}" for each in mounts), *container.args], image, True
        )
    flags = _DEVICE_FLAGS.get(devices.kind, []) if devices and not for_building else []
    is_complete = image.startswith(("/", ".")) or "://" in image or image.endswith(".sif")
    # Without --no-eval, Apptainer runs arguments and variables through a shell.
    argv = [container.runtime, "exec", "--no-eval", *flags, *(f"--bind={each}" for each in mounts), *container.args]
    return Container(argv, image if is_complete else f"docker://{image}")
