"""images.py TOOLS: builds the test images from this machine's own files, since no registry is needed that way.

Writes TOOLS/images.tar for containerd, and leaves TOOLS/rootfs/python as a sandbox for Apptainer.
    pause, busybox   no Python
    python           bash, Python, sshd and jq
    hostusr          nearly empty: a pod mounts this machine's /usr into it
"""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

TOOLS = Path(sys.argv[1])


def skeleton(name):
    root = TOOLS / "rootfs" / name
    shutil.rmtree(root, ignore_errors=True)
    for folder in (
        "etc",
        "root",
        "home",
        "tmp",
        "proc",
        "sys",
        "dev",
        "run",
        "usr/bin",
        "usr/sbin",
        "usr/lib",
        "usr/lib64",
    ):
        (root / folder).mkdir(parents=True)
    for folder in ("bin", "sbin", "lib", "lib64"):
        (root / folder).symlink_to(f"usr/{folder}")
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "etc/shadow").write_text("root:*:19000:0:99999:7:::\n")
    (root / "etc/image-name").write_text(name)
    return root


def add_busybox(root):
    busybox = shutil.copy(TOOLS / "debian/bin/busybox", root / "usr/bin")
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if not (root / "usr/bin" / applet).exists():
            (root / "usr/bin" / applet).symlink_to("busybox")
    return root


def add_python(root):
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("config-*", "test"))
    programs = ["/usr/bin/python3", "/usr/bin/bash", "/usr/bin/ssh", "/usr/bin/scp", "/usr/sbin/sshd", "/usr/bin/jq"]
    linked = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/*.so")], text=True)
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "usr/bin/python").symlink_to("python3")
    return add_busybox(root)


def add(archive, name, data):
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    archive.addfile(entry, io.BytesIO(data))


images = {
    "pause": add_busybox(skeleton("pause")),
    "busybox": add_busybox(skeleton("busybox")),
    "python": add_python(skeleton("python")),
    "hostusr": skeleton("hostusr"),
}
with tarfile.open(TOOLS / "images.tar", "w") as archive:
    for name, root in images.items():
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as files:
            files.add(root, ".")
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
        }
        add(archive, f"{name}.tar", layer.getvalue())
        add(archive, f"{name}.json", json.dumps(config).encode())
    manifest = [
        {"Config": f"{name}.json", "RepoTags": [f"localhost/{name}:1"], "Layers": [f"{name}.tar"]} for name in images
    ]
    add(archive, "manifest.json", json.dumps(manifest).encode())
