"""The examples in the README and the manual run as written, except for shorter training."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import keras_ese as ese
from keras_ese.pipelines.training_run.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text("utf-8")
PAGES = sorted((ROOT / "docs").glob("*.md"))


def find_examples(text):
    """Return the language and code of each runnable block. `bash` blocks are not runnable."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_commands(script, training_arguments="--set steps=150"):
    script = re.sub(r"--minutes \d+", training_arguments, script.replace("\\\n", ""))
    for line in script.splitlines():
        name, *arguments = shlex.split(line)
        command = [Path(sys.executable).with_name(name), *arguments]
        if arguments[0] in ("serve", "explore"):
            command += ["--port", "0"] + ["--rest-port", "0"] * (arguments[0] == "serve")
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                address = server.stdout.readline()
                server.terminate()
            assert "127.0.0.1" in address
        else:
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            assert not re.search("tensorflow|oneDNN|cuda|absl", result.stderr, re.IGNORECASE)


def run_examples(text):
    examples = find_examples(text)
    assert examples
    for language, code in examples:
        if language == "sh":
            run_commands(code)
        else:
            exec(code.replace("epochs=5", "epochs=1"), {})


@pytest.fixture
def readme_files(scene_files, scenes, monkeypatch):
    monkeypatch.chdir(scene_files.parent)
    scene_files.rename("leaves")
    Path("photos").mkdir()
    for path in ("photo.jpg", "photos/a.jpg"):
        Image.fromarray(scenes[0].image()).save(path)


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_examples((ROOT / "docs" / "tutorial.md").read_text("utf-8"))
    return directory


def test_readme_python_example_runs(readme_files, capsys):
    exec(dict(find_examples(README))["python"].replace("epochs=30", "epochs=3"), {})
    assert "photo.jpg 0.0\n" in capsys.readouterr().out
    assert len(ese.load("serving/leaves").segment("photo.jpg"))


def test_readme_commands_run(readme_files):
    # The tutorial trains with the default settings, so a small model is enough here.
    settings = ["steps=150", "long_side=64", "strides=[4]", "width=16", "batch_size=4"]
    run_commands(dict(find_examples(README))["sh"], " ".join(f"--set={item}" for item in settings))
    history = RunDirectory(Path("runs/leaves")).read_history()
    assert history.best_row["val_mask_ap50"] > 0.5
    assert Path("predictions/measurements.csv").read_text().count("a.jpg") > 0


@pytest.mark.parametrize(
    "name",
    [
        "data",
        "images",
        "training",
        "outputs",
        "serving",
        "retrieval",
        "clusters",
        "papers",
        "commands",
    ],
)
def test_leading_example_of_page_runs(name, tutorial_directory, monkeypatch):
    monkeypatch.chdir(tutorial_directory)
    run_examples((ROOT / "docs" / f"{name}.md").read_text("utf-8").partition("\n## ")[0])


def test_demo_command_writes_image(tmp_path):
    command = [Path(sys.executable).with_name("keras-ese"), "demo", "--steps", "150"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "demo" / "1" / "demo.png").width > 1000


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_page_links_have_targets(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
