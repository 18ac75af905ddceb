"""Generate the images in this directory: python docs/images/make.py"""

import contextlib
import runpy
from pathlib import Path

from PIL import Image

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn

IMAGE_DIRECTORY = Path(__file__).resolve().parent


def save_graph_image():
    tg.manual_seed(0)
    model = nn.Sequential()
    model.hidden, model.tanh, model.out = nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)
    x, y = tg.randn(32, 2), tg.randn(32, 1)
    learn.draw(nn.MSELoss()(model(x), y)).save("graph.png", dpi=96)


with contextlib.chdir(IMAGE_DIRECTORY):
    save_graph_image()
    runpy.run_path(str(IMAGE_DIRECTORY.parent.parent / "examples" / "lessons" / "03_regions.py"))
    for name in ("graph.png", "regions.png"):  # a 256-color palette cuts the file size to a third
        Image.open(name).convert("RGB").quantize(256).save(name, optimize=True)
