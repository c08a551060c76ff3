import functools
import io
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image, ImageCms

from lowbit import images


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def of_palette():
    image = Image.new("P", (3, 1), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (3, 1), (200, 0, 0, 51)), {}, (244, 204, 204)),
        (Image.new("RGBA", (3, 1), (200, 0, 0, 51)), {"icc_profile": SRGB}, (244, 204, 204)),
        (Image.new("RGB", (3, 1), (200, 0, 0)), {"icc_profile": b"damaged"}, (200, 0, 0)),
        (Image.new("LA", (3, 1), (0, 0)), {}, (255, 255, 255)),
        (of_palette(), {}, (10, 200, 30)),
        (of_palette(), {"transparency": 1}, (255, 255, 255)),
        (Image.new("L", (3, 1), 90), {}, (90, 90, 90)),
        (Image.new("1", (3, 1), 1), {}, (255, 255, 255)),
        (Image.fromarray(np.full((1, 3), 100 * 257, np.uint16)), {}, (100, 100, 100)),
        (Image.new("CMYK", (3, 1), (255, 0, 0, 0)), {"format": "JPEG", "quality": 100}, (0, 255, 255)),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(image, options, colour):
    assert np.array(images.decode(encoded(image, **options))).tolist() == [[list(colour)] * 3]


def test_a_photo_is_turned_upright_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = images.decode(encoded(Image.new("RGB", (8, 2)), "JPEG", exif=exif))
    assert upright.size == images.as_seen(upright).size == (2, 8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (encoded(Image.effect_noise((30, 30), 50))[:200], "damaged"),
        (encoded(Image.effect_noise((40, 30), 50))[:200], "40 x 30, but must have 1 to 1,000 pixels"),
    ],
    ids=["empty", "text", "truncated", "too large by its header"],
)
def test_a_bad_image_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        images.decode(data, max_pixels=1000)


def test_a_path_and_a_url_give_the_same_image(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    of_palette().save(tmp_path / "a.png")
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            assert images.load(f"{address}/a.png").tobytes() == images.load(tmp_path / "a.png").tobytes()
            with pytest.raises(OSError, match=r"b\.png.*404"):
                images.load(f"{address}/b.png")
        finally:
            server.shutdown()
    monkeypatch.setattr(images, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match=r"a\.png.*over the limit"):
        images.load(tmp_path / "a.png")
