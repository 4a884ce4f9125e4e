"""Measure the local server's latency, and load-test it with invalid requests and a new version.

python benchmarks/serving.py DATA [REQUESTS]
"""

import json
import shutil
import struct
import subprocess
import sys
import zlib
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import cv2
import numpy as np
import urllib3
from environment import describe_machine, read_memory_mb
from speed.inputs import make_mosaic

import keras_ese as ese


def measure_latency(directory: Path, urls: dict[str, str], data_directory: Path) -> None:
    image = cv2.imencode(".png", make_mosaic(data_directory, 640, 100, 0)[0])[1].tobytes()
    models = {"in process": ese.load(directory)} | {
        name: ese.load(url) for name, url in urls.items()
    }
    min_score = float(models["in process"].segment(image, 0.001).scores[99]) - 1e-6
    times = np.zeros((12, len(models), 15))
    for round_index, column, repeat in np.ndindex(times.shape):
        model, start_time = list(models.values())[column], perf_counter()
        count = len(model.segment(image, min_score))
        times[round_index, column, repeat] = 1000 * (perf_counter() - start_time)
    rounds = np.median(times[1:], axis=2)
    for name, milliseconds, ratios in zip(
        models, np.median(rounds, 0), (rounds / rounds[:, :1]).T, strict=True
    ):
        low, median, high = np.percentile(100 * ratios - 100, [0, 50, 100])
        print(
            f"{name}: {milliseconds:.1f} ms, {median:+.0f}% ({low:+.0f} to {high:+.0f}), "
            f"{count} objects"
        )


def run_load_test(
    directory: Path, urls: dict[str, str], data_directory: Path, pid: int, request_count: int
) -> None:
    valid_image = cv2.imencode(".png", make_mosaic(data_directory, 256, 30, 0)[0])[1].tobytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + valid_image[24:29]
    oversized = valid_image[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid_image[33:]
    invalid_images = {
        "junk": b"junk" * 999,
        "truncated": valid_image[: len(valid_image) // 2],
        "oversized": oversized,
    }
    clients, pool = [ese.load(url) for url in urls.values()], urllib3.PoolManager(maxsize=16)
    expected, memory = len(clients[0].segment(valid_image)), {}

    def send_request(request_index: int) -> str:
        if request_index == request_count // 2:
            shutil.copytree(directory / "1", directory / "staging").rename(directory / "2")
        if request_index % (request_count // 10) == 0:
            memory[request_index] = round(read_memory_mb(pid))
        if request_index % 10 == 0:  # Sent directly, because the client would reject these itself.
            kind = list(invalid_images)[request_index % 3]
            body = {"instances": [{"b64": b64encode(invalid_images[kind]).decode()}]}
            response = pool.request("POST", urls["rest"] + ":predict", json=body)
            status = response.json().get("predictions", [{}])[0].get("status")
            return f"{kind}: HTTP {response.status}, status {status}"
        try:
            return (
                "valid: correct"
                if len(clients[request_index % 2].segment(valid_image)) == expected
                else "WRONG"
            )
        except ese.EseError as error:
            return f"FAILED: {error}"

    start_time = perf_counter()
    with ThreadPoolExecutor(16) as executor:
        outcomes = Counter(executor.map(send_request, range(request_count)))
    versions = pool.request("GET", urls["rest"]).json()["model_version_status"]
    print(dict(outcomes), f"{request_count / (perf_counter() - start_time):.0f} requests a second")
    print(
        "versions:",
        {version["version"]: version["state"] for version in versions},
        "\nserver MB:",
        memory,
    )


if __name__ == "__main__":
    print(describe_machine())
    with TemporaryDirectory() as name:
        directory, data_directory = (
            ese.load("nuclei").export(Path(name, "nuclei")).parent,
            Path(sys.argv[1]),
        )
        command = [Path(sys.executable).with_name("keras-ese"), "serve", directory, "--json"]
        command += ["--port", "0", "--rest-port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                urls = json.loads("".join(server.stdout.readline() for _ in range(4)))
                measure_latency(directory, urls, data_directory)
                run_load_test(
                    directory,
                    urls,
                    data_directory,
                    server.pid,
                    int(sys.argv[2]) if sys.argv[2:] else 5000,
                )
            finally:
                server.terminate()
