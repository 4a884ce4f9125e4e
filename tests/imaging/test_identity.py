from keras_ese.imaging.identity import compute_content_digest, find_previous_path


def test_moved_file_keeps_its_identity_and_copy_is_new(tmp_path):
    original, copy = tmp_path / "old" / "a.tif", tmp_path / "new" / "a.tif"
    for path in (original, copy):
        path.parent.mkdir()
        path.write_bytes(b"pixels")
    digest = compute_content_digest(b"pixels")
    assert compute_content_digest(copy) == digest
    assert find_previous_path(original, digest, [copy, original]) == original
    assert find_previous_path(copy, digest, [original]) is None
    original.write_bytes(b"other pixels")
    assert find_previous_path(copy, digest, [original.with_name("b.tif"), original]) == original
