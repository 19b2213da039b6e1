"""Opens what cifar writes with the real ONNX Runtime, TensorBoard, safetensors and Chromium.

python .ci/check_exports.py PATH_TO_CIFAR
"""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from PIL import Image, ImageDraw
from playwright.sync_api import Page, sync_playwright
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CIFAR = Path(sys.argv[1]).resolve()
SMALL = "--data shapes --set model.widths=[16,32,32]"


def cifar(arguments: str, kernels: str = "") -> str:
    command = [str(CIFAR), *arguments.split(), "--quiet"]
    return subprocess.check_output(command, env={**os.environ, "CIFAR_KERNELS": kernels}, text=True)


def check_onnx(run: str, options: str, size: int) -> None:
    cifar(f"train --run {run} {options} --backend cpu")
    cifar(f"export --run {run} --output {run}.onnx")
    onnx.checker.check_model(f"{run}.onnx", full_check=True)
    with safe_open(f"{run}/model.safetensors", "numpy") as model:
        classes = json.loads(model.metadata()["cifar"])["content"]["classes"]

    pixels = np.random.default_rng(0).integers(0, 256, (7, size // 8, size // 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    Path(f"{run}-images").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"{run}-images/{index}.png")
    session = onnxruntime.InferenceSession(f"{run}.onnx")
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    # The fastest family may round to bf16.
    for kernels, tolerance in [("portable", 1e-4), ("", 0.05)]:
        lines = cifar(f"predict {run}-images --run {run} --no-tta --top 5 --format jsonl", kernels).splitlines()
        ranks = [{rank["label"]: rank["confidence"] for rank in json.loads(line)["top"]} for line in lines]
        expected = np.array([[rank[name] for name in classes] for rank in ranks])
        for count in [1, 7]:
            actual = session.run(["probabilities"], {"image": images[:count]})[0]
            np.testing.assert_allclose(actual, expected[:count], atol=tolerance)


def check_any_size_onnx(run: str, options: str) -> None:
    """Noise shows any difference in the filter or the crop."""
    cifar(f"train --run {run} {SMALL} {options} --backend cpu")
    cifar(f"export --run {run} --output {run}.onnx --any-size")
    onnx.checker.check_model(f"{run}.onnx", full_check=True)
    session, random = onnxruntime.InferenceSession(f"{run}.onnx"), np.random.default_rng(0)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["preprocessing"]["is_inside_graph"]
    # The same graph, cut before the network.
    model = onnx.load(f"{run}.onnx")
    network_input = next(node for node in reversed(model.graph.node) if node.op_type == "Sub").input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=network_input))
    resizer, steps = onnxruntime.InferenceSession(model.SerializeToString()), metadata["preprocessing"]
    for height, width in [(32, 32), (20, 27), (301, 97), (100, 133)]:
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        image.save(f"{run}.png")
        batch = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        probabilities, resized = resizer.run(None, {"image": batch})
        line = cifar(f"predict {run}.png --run {run} --no-tta --top 5 --format jsonl", "portable")
        ranks = {rank["label"]: rank["confidence"] for rank in json.loads(line)["top"]}
        # Resizers differ by a grey level in some pixels.
        np.testing.assert_allclose(probabilities[0], [ranks[name] for name in metadata["classes"]], atol=0.03)
        lengths = [steps["stored_size"] * length // min(image.size) for length in image.size]
        size = (lengths[0], lengths[1]) if steps["resize"] == "crop" else (steps["stored_size"],) * 2
        left, top = (round((length - steps["crop_size"]) / 2) for length in size)
        box = (left, top, left + steps["crop_size"], top + steps["crop_size"])
        expected = image.resize(size, Image.Resampling[steps["filter"].upper()])
        expected = expected.resize((steps["size"],) * 2, Image.Resampling.BILINEAR, box)
        np.testing.assert_allclose(255 * resized[0].transpose(1, 2, 0), np.asarray(expected), atol=2.1)


def check_tensorboard_across_a_kill() -> None:
    arguments = f"train {SMALL} --epochs 8 --backend cpu --run killed --resume"
    process = subprocess.Popen([CIFAR, *arguments.split(), "--quiet"])
    while not Path("killed/metrics.csv").exists():
        assert process.poll() is None
        time.sleep(0.005)
    time.sleep(0.05)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    cifar(arguments)

    events = EventAccumulator("killed", size_guidance={"scalars": 0}).Reload()
    rows = list(csv.DictReader(Path("killed/metrics.csv").read_text().splitlines()))
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, int(rows[-1]["step"]) + 1))
    logged = [(event.step, event.value) for event in events.Scalars("val/accuracy")]
    np.testing.assert_allclose(logged, [(int(row["step"]), float(row["val_accuracy"])) for row in rows], atol=1e-6)


def check_page(page: Page, name: str, charts: int, width: int) -> None:
    messages: list[str] = []
    page.on("console", lambda message: messages.append(message.text))
    page.on("request", lambda request: messages.append(request.url))
    page.goto(Path(name).resolve().as_uri(), wait_until="networkidle")
    assert [message for message in messages if not message.startswith("data:")] == [page.url], messages
    assert page.locator("svg").count() == charts
    page.evaluate("Promise.all([...document.images].map(image => (image.loading = 'eager', image.decode())))")
    assert page.evaluate("document.images.length >= 14 && [...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def check_gallery_controls(page: Page, predictions: list[dict[str, Any]]) -> None:
    def list_paths() -> list[str]:
        return page.locator("article:visible .path").all_text_contents()

    page.goto(Path("gallery.html").resolve().as_uri())
    assert list_paths() == [row["path"] for row in predictions]
    counts = Counter(row["label"] for row in predictions)
    assert len(counts) > 1
    for label, count in counts.items():
        page.get_by_role("button", name=f"{label} {count}", exact=True).click()
        assert list_paths() == [row["path"] for row in predictions if row["label"] == label]
    page.get_by_role("button", name=f"All {len(predictions)}").click()
    for order, sign in [("most", -1), ("least", 1)]:
        page.get_by_label("Sort by").select_option(order)
        ranked = sorted(predictions, key=lambda row: sign * row["confidence"])
        assert list_paths() == [row["path"] for row in ranked]
    page.get_by_label("Only unsure").check()
    assert list_paths() == [row["path"] for row in ranked if row["confidence"] < 0.7]
    page.get_by_label("Only unsure").uncheck()
    page.get_by_label("Path").fill(predictions[3]["path"].upper())
    assert list_paths() == [predictions[3]["path"]] and page.locator("output").text_content() == "1 shown"


def check_pages() -> None:
    # Noise may all get one class, and the gallery's filters need several.
    for name in ["ellipse", "rectangle"]:
        for fill in [None, "white"]:
            image = Image.new("RGB", (32, 32), "dimgrey")
            getattr(ImageDraw.Draw(image), name)((6, 6, 25, 25), fill=fill, outline="white", width=4)
            image.save(f"fast-images/{name}-{fill}.png")
    lines = cifar("predict fast-images gelu-images --run fast --html gallery.html --format jsonl").splitlines()
    cifar(f"audit {SMALL} --set train.epochs=0.3 --top 20 --html audit.html --backend cpu")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"])
        for name, charts in [("fast/report.html", 4), ("gallery.html", 0), ("audit.html", 0)]:
            for width in [1280, 375]:
                check_page(browser.new_page(viewport={"width": width, "height": 4000}), name, charts, width)
        check_gallery_controls(browser.new_page(), [json.loads(line) for line in lines])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for preset in ["default", "fast", "best"]:
            options = f"--config {preset} --data shapes --epochs 1.5 --set train.batch_size=64"
            check_onnx(preset, options, 32)
        check_onnx("gelu", f"{SMALL} --set model.activation=gelu --set data.size=48", 48)
        check_onnx("relu", f"{SMALL} --set model.activation=relu", 32)
        for network in ["resnet20", "wrn-10-2"]:
            check_onnx(network, f"--data shapes --model {network} --size 16 --epochs 4", 16)
        check_any_size_onnx("squash", "")
        crop = "--set data.resize=crop --set data.crop_fraction=0.8"
        check_any_size_onnx("crop", f"{crop} --set data.filter=bicubic --size 24")
        check_any_size_onnx("enlarged", f"{crop} --set data.filter=bilinear --set data.stored_size=21")
        check_tensorboard_across_a_kill()
        check_pages()
    print("ONNX Runtime, TensorBoard and Chromium accept the outputs.")


if __name__ == "__main__":
    main()
