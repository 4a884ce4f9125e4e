import json

import numpy as np
import pytest

from keras_ese.data import Dataset

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)
VIA_POLYGON = {"name": "polygon", "all_points_x": [4, 20, 20, 4], "all_points_y": [6, 6, 15, 15]}


@pytest.mark.parametrize("export_type", ["1", "2", "project", "csv"])
def test_load_via_each_export_type_gives_same_instances(
    write_file, tmp_path, describe_instances, export_type
):
    shapes = [VIA_POLYGON, {"name": "rect", "x": 4, "y": 6, "width": 16, "height": 9}]
    shapes += [{"name": "ellipse", "cx": 20, "cy": 15, "rx": 12, "ry": 4, "theta": np.pi / 2}]
    shapes += [{"name": "point", "cx": 1, "cy": 1}]
    attributes = {"name": "first", "Type": {"leaf": True, "stem": False}}
    regions = [{"shape_attributes": shape, "region_attributes": attributes} for shape in shapes]
    image = {
        "filename": "a.png",
        "regions": dict(enumerate(regions)) if export_type == "1" else regions,
    }
    if export_type == "csv":
        rows = [
            [json.dumps(cell).replace('"', '""') for cell in region.values()] for region in regions
        ]
        lines = "".join(f'a.png,"{shape}","{attribute}"\n' for shape, attribute in rows)
        write_file("via.csv", "#filename,region_shape_attributes,region_attributes\n" + lines)
    else:
        content = {"a.png1": image}
        write_file(
            "via.json", {"_via_img_metadata": content} if export_type == "project" else content
        )
    assert (
        describe_instances(Dataset.load(tmp_path))[:2] == [EXPECTED_LEAF] * 2
    )  # The image does not exist yet.
    write_file("a.png")
    dataset = Dataset.load(tmp_path)
    assert describe_instances(dataset)[2][1:5] == (16, 3, 24, 27) and len(dataset.faults) == 1
