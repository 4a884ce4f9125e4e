import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.request import urlopen

import pytest
import uvicorn
from fastapi.testclient import TestClient

import keras_ese as ese
from retrieval.explorer.app import create_app
from retrieval.ingestion import IndexIngester
from retrieval.inputs import list_sample_entries

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def populated_index(image_dataset_directory, index, generate_blobs):
    dataset = ese.Dataset.load("data")
    IndexIngester(index).add_entries(list_sample_entries(dataset, dataset.class_names))
    index.add(generate_blobs(2), f"z{MARKUP}", labels=MARKUP)
    return index


def test_explorer_serves_only_indexed_images_to_same_origin(
    populated_index, image_dataset_directory
):
    client = TestClient(create_app(populated_index), "http://127.0.0.1:8765")

    def get_status(name, **headers):
        return client.get("/api/thumbnail", params={"name": name}, headers=headers).status_code

    assert get_status("data/images/0.png") == 200
    assert (
        get_status("data/masks/0.png")
        == get_status(str(image_dataset_directory / "data/masks/0.png"))
        == 404
    )
    assert get_status("data/images/0.png", host="other.test") == 400
    assert get_status("data/images/0.png", origin="http://other.test") == 403
    assert client.get("/%2e%2e/app.py").status_code == 404
    assert "--model" in client.post("/api/photo", content=b"").json()["detail"]
    response = client.post("/api/search", json={"polygon": [[0, 0], [1, 1], [2, 2]]})
    assert response.status_code == 400 and "no area" in response.json()["detail"]


def test_explore_command_listens_on_loopback(populated_index):
    code = "from keras_ese.cli import main; main()"
    command = [sys.executable, "-c", code, "explore", str(populated_index.path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[1]
            assert address.startswith("http://127.0.0.1:")
            assert json.load(urlopen(address + "api/info"))["shapes"] == 14
        finally:
            process.send_signal(signal.SIGTERM)


@pytest.fixture
def page(populated_index, model):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    server = uvicorn.Server(uvicorn.Config(create_app(populated_index, model), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as server_socket, sync_playwright() as playwright:
        thread = threading.Thread(target=server.run, args=[[server_socket]])
        thread.start()
        try:
            flags = ["--disable-gpu", "--disable-quic"]
            page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
            page_errors = []
            page.on("pageerror", lambda error: page_errors.append(error))
            page.on(
                "request",
                lambda request: "//127.0.0.1" in request.url or page_errors.append(request.url),
            )
            page.goto(f"http://127.0.0.1:{server_socket.getsockname()[1]}/")
            yield page
            assert not page_errors
        finally:
            server.should_exit = True
            thread.join()


def test_explorer_page_searches_by_click_sketch_and_upload(page):
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    cards, outlines = page.locator("#matches .card"), page.locator("#viewer polygon")
    expect(outlines).to_have_count(3)
    page.click("#viewer polygon[data-id='2']")
    expect(cards).to_have_count(14)
    expect(cards.nth(1)).to_contain_text("#5 1.png")
    expect(cards.first.locator("img")).to_have_js_property("naturalWidth", 160)
    cards.nth(1).click()
    expect(page.locator("#viewer .shown")).to_have_attribute("data-id", "5")

    page.select_option("[name=on_border]", "true")
    expect(cards).to_have_count(4)
    page.select_option("[name=on_border]", "")
    page.select_option("[name=label]", MARKUP)
    expect(cards).to_contain_text([MARKUP, MARKUP])
    page.select_option("[name=label]", "")

    page.click("#sketch")
    page.mouse.move(400, 200)
    page.mouse.down()
    for x, y in (400, 300), (667, 300), (667, 200):
        page.mouse.move(x, y, steps=3)
    page.mouse.up()
    expect(page.locator("#status")).to_have_text("The 14 shapes nearest.")
    expect(cards.first).to_contain_text("#2 0.png")

    page.set_input_files("#photo", "data/images/3.png")
    expect(outlines).to_have_count(3)
    outlines.first.click()
    expect(cards.first).to_contain_text("3.png")
    Path("notes.png").write_text("not an image")
    page.set_input_files("#photo", "notes.png")
    expect(page.locator("#status.error")).to_contain_text("not an image")
