import numpy as np
from PIL import Image, PngImagePlugin

from tta_bench.data.png import is_unedited_png, read_png_command, write_png


def test_only_the_unedited_output_of_the_same_command_is_recognized(tmp_path):
    write_png(path := tmp_path / "a.png", np.eye(4, dtype=bool), command="predict")
    assert np.array_equal(Image.open(path), 255 * np.eye(4))
    assert is_unedited_png(path, "predict")
    assert not is_unedited_png(path, "explain")
    metadata = PngImagePlugin.PngInfo()
    for key, value in Image.open(path).info.items():
        metadata.add_text(key, value)
    Image.new("L", (4, 4)).save(path, pnginfo=metadata)
    assert read_png_command(path) == "predict"
    assert not is_unedited_png(path, "predict")
    path.write_text("text")
    assert read_png_command(path) is None
