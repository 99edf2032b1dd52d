"""Builds the kernels of large models with the real compilers of Intel and AMD, and reports what spills.

It fails if, for YOLOv2, ResNet-50, BERT or GPT-2, a product or a convolution spills, or attention spills more than 32
registers; if any kernel does not build; or if a chip is given matrices that it should not be.

No card is needed, and nothing is run: a preloaded library stands in for the kernel driver. Mesa 25 comes from the
folder of tools/debian.sh. Intel's chips need a C compiler as well.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = ("libvulkan1", "mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev")
# The driver, what it calls the chip, and whether the chip should get matrices.
CHIPS = {
    "tiger-lake": ("intel", "9a49", False),
    "arc-a770": ("intel", "56a0", False),
    "lunar-lake": ("intel", "64a0", True),
    "renoir": ("radeon", "renoir", False),
    "polaris": ("radeon", "polaris10", False),
    "rdna2": ("radeon", "navi21", False),
    "rdna3": ("radeon", "navi31", True),
}


def build_for(chip: str, root: Path, scratch: Path, options: list[str]) -> bool:
    driver, name, has_matrices = CHIPS[chip]
    libraries = root / "usr/lib/x86_64-linux-gnu"
    card = libraries / "libamdgpu_noop_drm_shim.so" if driver == "radeon" else scratch / "intel_card.so"
    if not card.exists():
        (scratch / "xf86drm.h").symlink_to(root / "usr/include/xf86drm.h")
        headers = [f"-I{scratch}", f"-I{root}/usr/include/libdrm"]
        subprocess.run(["cc", "-shared", "-fPIC", *headers, HERE / "intel_card.c", "-o", card], check=True)
    settings = {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{driver}_icd.json"),
        "NODEVICE_SELECT": "1",
        "AMDGPU_GPU_ID" if driver == "radeon" else "INTEL_CARD": name,
    }
    # This Python, on the folder's C library, which its drivers need.
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, "--preload", card]
    command = [*loader, sys.executable, "-m", "tools.spills.chip", chip, *options, *["--matrices"] * has_matrices]
    return not subprocess.run(command, env=os.environ | settings, cwd=HERE.parents[1]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chips", nargs="*", metavar="CHIP", help=f"of {', '.join(CHIPS)} (default: all)")
    parser.add_argument("--verbose", action="store_true", help="list every product, convolution and attention kernel")
    args = parser.parse_args()
    if unknown := set(args.chips) - set(CHIPS):
        parser.error(f"there is no chip {unknown.pop()!r}")
    root = Path(subprocess.check_output([HERE.parent / "debian.sh", "install", *PACKAGES], text=True).strip())
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--verbose"] * args.verbose
        failed = [chip for chip in args.chips or CHIPS if not build_for(chip, root, Path(scratch), options)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
