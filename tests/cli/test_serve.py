"""The `keras-ese serve` command."""

import json
import signal
import subprocess
import sys

import numpy as np
import psutil

import keras_ese as ese

ONE_PIXEL_IMAGE = np.ones((1, 1), np.uint8)


def test_serve_command_listens_on_loopback_and_exits_on_sigterm(stub_export_directory):
    command = [sys.executable, "-c", "from keras_ese.cli import main; main()", "serve"]
    command += [stub_export_directory, "--name", "dots", "--port", "0", "--rest-port", "0"]
    command += ["--label", "stable=1"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = json.loads("".join(process.stdout.readline() for _ in range(4)))
            assert [len(ese.load(url).segment(ONE_PIXEL_IMAGE)) for url in urls.values()] == [1, 1]
            assert ese.load(urls["rest"] + "/labels/stable").info.class_names == ("dot",)
            hosts = [
                connection.laddr.ip.removeprefix("::ffff:")
                for connection in psutil.Process(process.pid).net_connections()
                if connection.status == "LISTEN"
            ]
            assert hosts == ["127.0.0.1"] * 2
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
