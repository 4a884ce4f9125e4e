"""The members that QuPath's `ROITypeAdapters` reads. QuPath itself is not run."""

import json

import pytest
import shapely

# The depth and the time point of the selected plane.
PLANES = {
    "flat.tif": (0, 2),
    "flat_channels.tif": (0, 1),
    "series.tif": (0, 2),
    "time.tif": (0, 2),
    "two_channels.tif": (0, 0),
    "hyperstack.tif": (2, 1),
}


@pytest.mark.parametrize(
    ("subdirectory", "object_type"),
    [("geojson", "detection"), ("geojson_annotations", "annotation")],
)
def test_objects_have_stored_coordinates_and_plane(predicted_images, subdirectory, object_type):
    for path, output_directory, _ in predicted_images:
        (geojson_path,) = output_directory.glob(f"{subdirectory}/*.geojson")
        (feature,) = json.loads(geojson_path.read_text())["features"]
        geometry = feature["geometry"]
        assert shapely.geometry.shape(geometry).bounds == pytest.approx((5, 10, 25, 20)), path
        z, t = PLANES.get(path.name, (None, None))
        assert geometry.get("plane") == (None if z is None else {"c": -1, "z": z, "t": t}), path
        assert feature["properties"]["objectType"] == object_type
