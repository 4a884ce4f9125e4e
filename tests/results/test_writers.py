import csv
import json
import zipfile

import numpy as np
import pytest
import roifile
import shapely
import tifffile
from PIL import Image

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError
from keras_ese.results.writers import FORMAT_SUFFIXES

RECTANGLE = [[10, 10], [30, 10], [30, 20], [10, 20]]
OVERLAPPING_RECTANGLE = [[20.25, 15], [80, 15], [80, 40], [20.25, 40]]
SELF_INTERSECTING_POLYGON = [[40, 45], [50, 55], [50, 45], [40, 55]]


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_csv_escapes_formulas_and_delimiters(make_instances, tmp_path):
    instances = make_instances([RECTANGLE, RECTANGLE], class_names=("=1+1", 'a,"b"\nc'))
    instances.save(tmp_path / "a.csv")
    assert [row["class"] for row in read_csv_rows(tmp_path / "a.csv")] == ["'=1+1", 'a,"b"\nc']


def test_csv_keeps_all_digits_of_integrated_intensity(make_instances, tmp_path):
    image = np.full((60, 80, 1), 65_533, np.uint16)
    make_instances([[[0, 0], [79, 0], [79, 59], [0, 59]]], image=image).save(tmp_path / "a.csv")
    assert read_csv_rows(tmp_path / "a.csv")[0]["integrated_channel_0"] == str(79 * 59 * 65_533)


def test_label_image_assigns_overlap_to_higher_score(make_instances, tmp_path):
    instances = make_instances([RECTANGLE, OVERLAPPING_RECTANGLE], scores=[0.5, 0.9])
    instances.save(tmp_path / "a.tif")
    instances.save(tmp_path / "a.png", "labels")
    low_score_mask, high_score_mask = instances.masks()
    expected = np.where(high_score_mask, 2, low_score_mask)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), expected)
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)


def test_geojson_repairs_self_intersecting_polygon(make_instances, tmp_path):
    make_instances([OVERLAPPING_RECTANGLE, SELF_INTERSECTING_POLYGON]).save(tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert geometries[0].equals(shapely.Polygon(OVERLAPPING_RECTANGLE))
    assert geometries[1].is_valid and geometries[1].area == 50
    names = [feature["properties"]["classification"]["name"] for feature in features]
    assert names == ["no", "épi"]


def test_imagej_rois_preserve_subpixel_coordinates(make_instances, tmp_path):
    polygons = [RECTANGLE, OVERLAPPING_RECTANGLE]
    make_instances(polygons, class_names=("../a", "épi")).save(tmp_path / "a.zip")
    rois = roifile.roiread(tmp_path / "a.zip")
    assert [roi.coordinates().tolist() for roi in rois] == polygons
    assert [roi.name for roi in rois] == ["0000 ../a", "0001 épi"]


def test_labelme_without_source_file_embeds_image(make_instances, gradient_image, tmp_path):
    polygons = [RECTANGLE, OVERLAPPING_RECTANGLE]
    pixels = (gradient_image % 251).astype(np.uint8)
    make_instances(polygons, image=pixels).save(tmp_path / "a.json")
    (sample,) = Dataset.load(tmp_path)
    assert np.array_equal(sample.image(), pixels)
    assert [pieces[0].tolist() for pieces in sample.pieces()] == polygons


def test_to_coco_uses_original_category_ids(make_instances):
    results = make_instances([RECTANGLE, OVERLAPPING_RECTANGLE]).to_coco(image_id=812)
    ids = [(result["image_id"], result["category_id"]) for result in results]
    assert ids == [(812, 3), (812, 17)]


@pytest.mark.parametrize("format", FORMAT_SUFFIXES)
@pytest.mark.parametrize(
    "polygons",
    [[], [[[3, 3]] * 4], [[[-9, -9], [-5, -9], [-5, -5]]]],
    ids=["no_instances", "zero_area", "outside_image"],
)
def test_save_without_foreground_pixels_writes_readable_file(
    make_instances, gradient_image, tmp_path, format, polygons
):
    path = tmp_path / "a"
    make_instances(polygons, image=gradient_image).save(path, format)
    assert bool(path.stat().st_size) == (format != "yolo" or bool(polygons))
    match format:
        case "overlay":
            assert Image.open(path).size == (640, 480)
        case "labels":
            assert np.array_equal(tifffile.imread(path), np.zeros((60, 80)))
        case "csv":
            assert len(read_csv_rows(path)) == len(polygons)
        case "coco":
            assert len(json.loads(path.read_text())) == len(polygons)
        case "labelme":
            assert len(json.loads(path.read_text())["shapes"]) == len(polygons)
        case "yolo":
            assert len(path.read_text().splitlines()) == len(polygons)
        case "geojson":
            features = json.loads(path.read_text())["features"]
            assert all(shapely.geometry.shape(feature["geometry"]).is_valid for feature in features)
        case "imagej":
            with zipfile.ZipFile(path) as archive:
                assert len(archive.namelist()) == len(polygons)


def test_save_rejects_unknown_extension(make_instances, tmp_path):
    with pytest.raises(ConfigError, match=r"Did you mean '\.geojson'"):
        make_instances([RECTANGLE]).save(tmp_path / "a.gojson")
