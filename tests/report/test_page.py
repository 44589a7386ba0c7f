"""The HTML report, as a browser parses it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import nets
import onnx
import pytest

HOSTILE = "</title></svg><script>document.title='run'</script><img src=x onerror=alert(1)>\"'&amp;"


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def in_python(path):
    return path.read_text("utf-8")


def in_chromium(path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        (pytest.fail if os.environ.get("QUANTKIT_NEEDS_CHROMIUM") else pytest.skip)("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    line = [browser, *flags.split(), *sandbox, f"--user-data-dir={path.parent / 'profile'}", path.as_uri()]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


@pytest.mark.parametrize("read", [in_python, in_chromium])
@pytest.mark.parametrize(
    "command", ["quantize-static model.onnx -o q.onnx --exclude head*", "compare model.onnx q.onnx"]
)
def test_the_page_is_whole_offline_and_keeps_names_as_text(cli, project, read, command):
    model = nets.classifier()
    for node in model.graph.node:
        node.name += HOSTILE
        node.output[0] += HOSTILE
        node.input[:] = [name + HOSTILE * name.startswith("t") for name in node.input]
    model.graph.output[0].name += HOSTILE
    onnx.save(model, "model.onnx")
    photo = "0&lt;b.png" if os.name == "nt" else "0<b>.png"  # Windows allows no < in a name.
    (project / "photos" / "0.png").rename(project / "photos" / photo)
    cli("quantize-static model.onnx -o q.onnx --random 8 --exclude head*")
    cli(f"{command} --data photos --preset imagenet --html page.html")
    page = Document(read(project / "page.html"))
    kinds = [tag for tag, _ in page.tags]
    assert "script" not in kinds and kinds.count("img") == 6 and kinds.count("svg") >= 5
    assert all(
        attributes.get("src", "data:").startswith("data:") and "href" not in attributes for _, attributes in page.tags
    )
    headings = [
        "Checked against float",
        "Size",
        "Speed",
        "Error along the network",
        "The worst tensors",
        "What stayed float",
        "Images as the model saw them",
    ]
    assert sorted(headings, key=page.text.index) == headings
    assert f"head{HOSTILE}" in page.text and photo in page.text


def test_the_page_gives_the_speed_that_the_summary_gave(cli, project):
    summary = cli("quantize-static model.onnx -o q.onnx --random 8 --html page.html").out
    assert "2.00x float's" in summary and "Speed2.00x" in Document((project / "page.html").read_text("utf-8")).text


def test_the_page_says_that_a_devices_model_was_not_timed_on_the_device(cli, project):
    cli("quantize-static model.onnx -o q.onnx --data photos --preset imagenet --target tensorrt --html page.html")
    assert (
        "here, for one run on an input of 1x3x16x16, not on the target"
        in Document((project / "page.html").read_text("utf-8")).text
    )
