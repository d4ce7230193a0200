"""Runs the command line: in this process, or for real with its ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mfu_audit.cli.app import main

ROOT = Path(__file__).parents[2]
AUDIT = [sys.executable, "-m", "mfu_audit"]


def call(monkeypatch, capfd, *arguments):
    """The exit status, standard output and standard error."""
    monkeypatch.setattr(sys, "argv", ["mfu-audit", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit:
        main()
    return (exit.value.code or 0, *capfd.readouterr())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks=2, *options):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


def launch(*command, cwd=ROOT):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
