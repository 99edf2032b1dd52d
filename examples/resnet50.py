"""Names what is in a photograph with a pretrained ResNet-50, on Keel and on the CPU. Needs transformers and pillow."""

import argparse
import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import torch_keel  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", nargs="?", help="default: a photograph of a Chinese temple that comes with scikit-learn")
parser.add_argument("--model", default="microsoft/resnet-50", help="a name on the Hugging Face hub, or a folder")
args = parser.parse_args()

try:
    photo = Image.open(args.photo) if args.photo else Image.fromarray(load_sample_image("china.jpg"))
    photo = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224), bleed=1 / 16)
except OSError as error:
    sys.exit(f"Could not read the photograph: {error}")
imagenet_mean, imagenet_deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
pixels = ((torch.from_numpy(np.array(photo)) / 255 - imagenet_mean) / imagenet_deviation).permute(2, 0, 1)[None]

model = AutoModelForImageClassification.from_pretrained(args.model).eval()
with torch.no_grad():
    on_cpu = model(pixels).logits[0].softmax(0)
    on_keel = model.to("keel")(pixels.to("keel")).logits[0].softmax(0).cpu()

top_five = on_keel.topk(5).indices.tolist()
print(f"{'Keel':>8}{'CPU':>9}")
for label in top_five:
    print(f"{on_keel[label]:8.3%} {on_cpu[label]:8.3%}  {model.config.id2label[label]}")
if top_five != on_cpu.topk(5).indices.tolist():
    sys.exit("The CPU's top five are different.")
print("The CPU's top five are the same.")
