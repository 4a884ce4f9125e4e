import pytest

from keras_ese.data import Dataset
from keras_ese.errors import DataError

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)


def make_cvat_xml(body, labels=("leaf",)):
    names = "".join(f"<label><name>{name}</name></label>" for name in labels)
    size = "<original_size><width>40</width><height>30</height></original_size>"
    meta = f"<meta><task><labels>{names}</labels>{size}</task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{meta}\n{body}\n</annotations>'


def test_load_cvat_project_reads_shapes_groups_and_subsets(
    write_file, tmp_path, describe_instances
):
    shapes = """
      <polygon label="leaf" points="4.00,6.00;20.00,6.00;20.00,15.00;4.00,15.00"/>
      <mask label="leaf" rle="0, 2, 2, 2" left="2" top="1" width="3" height="2" group_id="4"/>
      <polygon label="leaf" points="30,20;32,20;32,22;30,22" group_id="4"/>
      <ellipse label="leaf" cx="20" cy="15" rx="12" ry="4" rotation="90"/>
      <box label="leaf" xtl="1" ytl="1" xbr="5" ybr="5"/><tag label="leaf"/>"""
    image = '<image name="a.png" subset="{}" width="40" height="30">{}</image>'
    body = image.format("Train", shapes) + image.format("Validation", "")
    write_file("annotations.xml", make_cvat_xml(body, ["stem", "leaf"]))
    write_file("images/Train/a.png")
    write_file("images/Validation/a.png")
    dataset = Dataset.load(tmp_path)
    polygon, group, ellipse = describe_instances(dataset)
    assert (polygon, group) == (EXPECTED_LEAF, ("leaf", 2, 1, 32, 22, 8)) and ellipse[1:5] == (
        16,
        3,
        24,
        27,
    )
    assert dataset.class_names == ("stem", "leaf") and len(dataset.faults) == 1
    assert Dataset.load(tmp_path, "val")[0].path.parent.name == "Validation"


def test_load_cvat_video_reads_only_visible_frames(write_file, tmp_path, describe_instances):
    polygon = '<polygon frame="{}" outside="{}" points="4,6;20,6;20,15;4,15"/>'
    write_file(
        "a.xml",
        make_cvat_xml(f'<track label="leaf">{polygon.format(3, 0)}{polygon.format(4, 1)}</track>'),
    )
    frame = write_file("images/frame_000003.PNG")
    dataset = Dataset.load(tmp_path)
    assert [sample.path for sample in dataset] == [frame] and describe_instances(dataset) == [
        EXPECTED_LEAF
    ]


def test_load_cvat_with_xml_entity_raises(write_file):
    text = '<!DOCTYPE a [<!ENTITY x "xx">]><annotations><version>&x;</version></annotations>'
    with pytest.raises(DataError, match=r"a\.xml"):
        Dataset.load(write_file("a.xml", text))
