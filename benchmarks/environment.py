"""Describe the machine, and install the peers (competing libraries) in a separate environment."""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

CORE_COUNT = len(os.sched_getaffinity(0))
PEERS_ENVIRONMENT = Path(__file__).parents[1] / ".venv-peers"


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", cpu_info)
    precision = ", with bfloat16" if "avx512_bf16" in cpu_info else ""
    return f"{name[1] if name else platform.processor()}, {CORE_COUNT} cores{precision}"


def read_memory_mb(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1e3


@cache
def install_peers() -> Path:
    """Install the peers, unless this Python version has installed the same requirements."""
    python, marker = PEERS_ENVIRONMENT / "bin" / "python", PEERS_ENVIRONMENT / "installed"
    requirements = Path(__file__).with_name("peers.txt")
    state = f"{platform.python_version()}\n{requirements.read_text()}"
    if not marker.exists() or marker.read_text() != state:
        subprocess.run(
            [sys.executable, "-m", "venv", "--clear", PEERS_ENVIRONMENT.resolve()], check=True
        )
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        marker.write_text(state)
    return python
