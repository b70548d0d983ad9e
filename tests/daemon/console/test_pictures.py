"""Pictures in the console, in real Chromium."""

import base64
import io
import re

import pytest
from PIL import Image

from tests.support.proxy import proxying
from tests.support.server import serving
from tests.support.vision import file_of, noise, write_idefics3

pytestmark = pytest.mark.tier2

PASTE = """(box, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def sideways_photo():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter
    Image.new("RGB", (4000, 3000), "red").save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def test_a_picture_is_attached_or_pasted_and_outlasts_a_reload(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    small = file_of(noise(60, 25))
    with serving("-m", write_idefics3(tmp_path / "tiny"), "--in-process", "-t", 1) as server, proxying(server) as proxy:
        page = profile.open(proxy.url)
        page.fill("[name=max_tokens]", "2")
        files = {"photo.jpg": sideways_photo(), "broken.jpg": b"no picture"}
        page.set_input_files(
            "#attach-files", [{"name": n, "mimeType": "image/jpeg", "buffer": b} for n, b in files.items()]
        )
        page.shows(".notice.problem:visible p", re.compile("broken.jpg was not attached. This browser cannot read it"))
        page.eval_on_selector("#message", PASTE, list(small))
        page.wait_for_selector("#attachments img[alt='pasted.png']")
        page.reload()
        page.ask("Which")
        page.reload()
        page.wait_for_function(
            "() => [...document.querySelectorAll('.user img')].map((i) => i.naturalWidth) == '1536,60'"
        )
        *pictures, text = proxy.bodies()[0]["messages"][0]["content"]
    photo, pasted = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in pictures)
    assert (Image.open(io.BytesIO(photo)).size, pasted, text["text"]) == ((1536, 2048), small, "Which")


def test_a_model_that_cannot_see_says_so_before_anything_is_sent(page):
    page.set_input_files("#attach-files", {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(8, 8))})
    page.shows(".notice.problem:visible p", re.compile("a.png was not attached. This model does not take pictures"))
