import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

import keras_ese as ese
from keras_ese.cli import app
from keras_ese.errors import EseError
from retrieval import ShapeIndex
from retrieval.filters import Between, parse_field, parse_field_criteria
from retrieval.ingestion import IndexIngester
from retrieval.inputs import list_sample_entries
from retrieval.plotting import read_display_image


def run_command(command, exit_code=0):
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def search_index(command):
    return [result["matches"] for result in run_command(f"index search ix {command}")["results"]]


@pytest.fixture
def dataset_index(image_dataset_directory):
    run_command("index add ix data --field plate=007 --pixel-size 2")


def test_index_add_skips_unchanged_dataset(image_dataset_directory):
    assert run_command("index add ix data --field plate=007 --pixel-size 2")["shapes"] == 12
    assert (
        run_command(
            f"index add ix {image_dataset_directory}/data --field plate=007 --pixel-size 2"
        )["sources_unchanged"]
        == 4
    )


def test_index_search_at_point_returns_and_plots_matches(dataset_index):
    [bars] = search_index("./data/images/0.png --point 60,20 -k 4 --plot out/bars.png")
    assert [match["source"] for match in bars] == [
        f"data/images/{image_index}.png" for image_index in range(4)
    ]
    assert [match["area"] for match in bars] == [4 * 15 * height for height in (40, 43, 46, 49)]
    assert Image.open("out/bars.png").width == 5 * 166


def test_index_search_and_outliers_apply_filters(dataset_index):
    assert len(search_index("data/images/0.png")) == 3
    assert len(search_index("[[0,0],[9,0],[0,9]] --on-border --field plate=007")[0]) == 4
    assert search_index("1 2 --field plate=7") == [[], []]
    assert (
        len(run_command("index outliers ix -k 2 --not-on-border --plot odd.png")["outliers"]) == 2
    )


def test_index_export_filters_by_source(dataset_index):
    run_command("index export ix one.npz --source data/images/1.png")
    assert np.load("one.npz")["ids"].tolist() == [4, 5, 6]


def test_index_remove_deletes_sources_and_ids(dataset_index, image_dataset_directory):
    assert run_command(f"index remove ix {image_dataset_directory}/data/images/1.png --id 1") == {
        "shapes_removed": 4,
        "shapes": 8,
    }
    assert run_command("index info ix")["sources"] == 3
    assert "data/images/0.png" in CliRunner().invoke(app, ["index", "search", "ix", "2"]).stdout


def test_index_add_with_model_resumes_and_detects_changes(
    image_dataset_directory, model, monkeypatch
):
    segment = model.segment

    def segment_until_interrupt(image, min_score, **_):
        if model.calls == 2:
            raise KeyboardInterrupt
        return segment(image)

    command = "index add ix data/images --model m --descriptor coefficients"
    model.segment = segment_until_interrupt
    assert CliRunner().invoke(app, command.split()).exit_code
    model.segment = segment
    Path("data/images/bad.png").write_text("not an image")
    result = run_command(command, exit_code=1)
    assert (result["sources_unchanged"], result["shapes"], model.calls) == (2, 12, 4)
    assert list(result["failed"]) == ["data/images/bad.png"]

    Path("data/images/bad.png").unlink()
    shutil.copy("data/images/0.png", "data/images/3.png")
    assert run_command(command)["sources_replaced"] == 1
    model.segment = lambda image, min_score=None, **_: segment(image)[1:]
    assert run_command(command + " --min-score 0.6")["sources_replaced"] == 4
    assert run_command(command)["sources_unchanged"] == 4
    shutil.copy("data/images/1.png", "new.png")
    [[match]] = search_index("new.png --model m --point 60,20 -k 1 --plot new.jpg")
    assert (match["source"], match["distance"]) == ("data/images/1.png", 0)


def test_index_add_predictions_keeps_scores_and_images(image_dataset_directory, model):
    run_command("predict m data/images --out out")
    assert run_command("index add ix out")["shapes"] == 12
    assert run_command("index add ix out/coco/annotations.json")["sources_unchanged"] == 4
    [best] = search_index("1 --min-score 0.8")
    assert [match["score"] for match in best] == [0.9] * 4
    assert best[0]["image"] == str(image_dataset_directory / "data/images/0.png")


def test_index_add_predictions_keeps_unit(image_dataset_directory, model):
    run_command("predict m data/images --out out --pixel-size 3 --unit nm")
    run_command("index add ix out")
    [[match]] = search_index("1 -k 1 --min-area 1")
    assert (match["pixel_size"], match["unit"]) == (3, "nm")


def test_index_add_silhouettes_labels_by_directory(image_dataset_directory):
    mask = np.array(Image.open("data/masks/0.png"))
    for value, name in enumerate(["round/a.png", "long/a.png", "b.png"], 1):
        Path("shapes", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask != value).save(Path("shapes", name))
    run_command("index add ix shapes --silhouettes")
    Image.fromarray(mask.T == 2).save("query.png")
    assert search_index("query.png")[0][0]["label"] == "long"
    assert run_command("index info ix")["labels"] == {"long": 1, "round": 1}


def test_index_add_stores_each_page_as_source(image_dataset_directory, model):
    pages = np.array([Image.open(f"data/images/{image_index}.png") for image_index in (0, 3)])
    tifffile.imwrite("stack.tif", pages)
    for page in (0, 1, 1):
        assert (
            run_command(f"index add ix stack.tif --model m --page {page}")["shapes"] == 3 + 3 * page
        )
    with ShapeIndex("ix") as index:
        assert [read_display_image(source)[55, 60, 0] > 99 for source in index.list_sources()] == [
            False,
            True,
        ]


def test_ingester_keeps_distinct_in_memory_datasets(index):
    counts = []
    for seed in (0, 1, 1):
        dataset = ese.draw_scenes(2, size=96, seed=seed)
        IndexIngester(index).add_entries(list_sample_entries(dataset, dataset.class_names))
        counts.append(len(index.list_sources()))
    assert counts == [2, 4, 4]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("search nowhere 1", "no shape index"),
        ("info data", "not a shape index"),
        ("search ix 99", "no shape with id 99"),
        ("search ix photo.png", "give --model"),
        ("search ix data/images/0.png --point 1,1", "no object at"),
        ("search ix [[0,0],[1]]", "not a polygon"),
        ("search ix 1 --field plate", "name=value"),
        ("remove ix data/images/0.png typo.png", "no source typo.png"),
        ("add ix data --sensitive-to size", "holds invariant"),
        ("add new data --descriptor coefficients", "--model"),
        ("add new photo.png", "--model or --silhouettes"),
    ],
)
def test_index_command_with_invalid_input_raises_and_changes_nothing(
    image_dataset_directory, command, message
):
    run_command("index add ix data")
    shutil.copy("data/images/0.png", "photo.png")
    with pytest.raises(EseError, match=message):
        run_command(f"index {command}")
    assert run_command("index info ix")["shapes"] == 12 and not Path("new").exists()


def test_parse_field_infers_value_types():
    texts = ["a=1", "a=1.5", "a=true", "a=007", "a=1e3", "a=NaN", "a=x=y"]
    assert [parse_field(text)[1] for text in texts] == [1, 1.5, True, "007", "1e3", "NaN", "x=y"]
    assert parse_field_criteria(["day=2..", "date=2024-01..2024-06"]) == {
        "day": Between(2, np.inf),
        "date": Between("2024-01", "2024-06"),
    }


def test_import_of_retrieval_and_cli_loads_no_slow_packages():
    code = "import sys, retrieval, keras_ese.cli; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "keras", "scipy", "matplotlib", "fastapi"} & set(module_names)
