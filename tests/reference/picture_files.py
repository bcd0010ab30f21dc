#!/usr/bin/env python3
"""Write picture_files/, for the engine's tests of pictures.

It holds files in each form that Pillow saves, each with the pixels that Pillow reads from it, and `sizes.json`, which
says what each family's processor makes of pictures of many sizes. Run it again when a case in vision/ changes.
"""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageOps

import vision_libraries

HERE = Path(__file__).parent
OUT = HERE / "picture_files"
ORIENTATION = 0x0112
PROCESSORS: list[tuple[str, dict[str, Any]]] = [
    ("idefics3", {}),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"size": {"longest_edge": 75}}),
    ("gemma3", {}),
    ("gemma4-causal", {}),
    ("qwen3_5", {}),
    ("minicpmv4_6", {}),
    ("kimi_vl", {}),
    ("kimi_vl", {"pad_input": False}),
]


def smooth(mode: str) -> Image.Image:
    """Gradients, which JPEG keeps well, and which tell each turn and flip from the others."""
    pixels = bytes(it for y in range(16) for x in range(24) for it in (10 * x, 15 * y, 250 - 4 * x - 5 * y, 11 * x))
    image = Image.frombytes("RGBA", (24, 16), pixels)
    return image.convert(mode) if mode in ("RGBA", "LA") else image.convert("RGB").convert(mode)


def as_seen(file: Path) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode == "I;16":  # Pillow's own conversion clips at 255, which no viewer does.
        image = image.point(lambda value: value / 257)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def write_files() -> None:
    def save(name: str, image: Image.Image, orientation: int = 1, **options: Any) -> None:
        if orientation != 1:
            options["exif"] = Image.Exif()
            options["exif"][ORIENTATION] = orientation
        image.save(OUT / name, **options)
        as_seen(OUT / name).save(OUT / f"{name}.seen.png", exif=b"")

    rgb = smooth("RGB")
    for mode in ("RGB", "RGBA", "L", "LA", "P", "1"):
        save(f"{mode.lower()}.png", smooth(mode))
    save("keyed.png", smooth("P"), transparency=smooth("P").getpixel((3, 3)))
    save("16-bit.png", smooth("L").convert("I").point(lambda value: value * 257).convert("I;16"))
    for mode in ("L", "CMYK"):
        save(f"{mode.lower()}.jpg", smooth(mode), quality=95)
    save("progressive.jpg", rgb, quality=95, progressive=True)
    save("restarts.jpg", rgb, quality=95, restart_marker_blocks=1)
    for orientation in range(1, 9):
        save(f"turned-{orientation}.jpg", rgb, orientation, quality=95)
    save("turned.png", rgb, 6)
    save("turned.webp", rgb, 8, lossless=True)
    save("lossy.webp", rgb, quality=95)
    save("rgba.webp", smooth("RGBA"), lossless=True)
    save("keyed.gif", smooth("P"), transparency=smooth("P").getpixel((3, 3)))
    for kind in ("gif", "png", "webp"):
        save(f"animated.{kind}", rgb, save_all=True, append_images=[ImageOps.invert(rgb)], lossless=True)
    for kind in ("avif", "bmp", "tiff"):
        rgb.resize((4, 4)).save(OUT / f"unreadable.{kind}")


def patterned(width: int, height: int) -> Image.Image:
    """The test makes the same pattern. Its hard edges tell one resampling filter from another."""
    places = ((x, y, channel) for y in range(height) for x in range(width) for channel in range(3))
    return Image.frombytes(
        "RGB", (width, height), bytes((x // 3 * 7 + y // 2 * 13 + c) ** 2 % 256 for x, y, c in places)
    )


def processed(folder: Path, size: tuple[int, int]) -> str:
    """A digest of the prompt's ids, and of each view's size and bytes."""
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
    prompt = vision_libraries.prompt(folder, [message], [patterned(*size)])
    digest = hashlib.sha256(str(prompt.tokens).encode())
    for view in prompt.views:
        digest.update(f"{view.shape[2]}x{view.shape[1]}".encode())
        digest.update(((view + 1) * 127.5).round().byte().contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]


def write_sizes() -> None:
    rng = Random(1)
    sizes = [(8, 8), (32, 32), (36, 28), (44, 52), (96, 96), (700, 9), (9, 700), (300, 200), (200, 301), (64, 32)]
    sizes += [(rng.randint(9, 160), rng.randint(9, 160)) for _ in range(20)]
    lines = []
    for case, settings in PROCESSORS:
        with TemporaryDirectory() as scratch:
            folder = shutil.copytree(HERE / "vision" / case, Path(scratch) / case)
            if settings:
                config = folder / "preprocessor_config.json"
                config.write_text(json.dumps(json.loads(config.read_text()) | settings))
            # Kimi-VL's processor crops so thin a picture to nothing.
            usable = [size for size in sizes if "pad_input" not in settings or max(size) < 700]
            pictures = [[*size, processed(folder, size)] for size in usable]
        lines.append(json.dumps({"case": case, "settings": settings, "pictures": pictures}))
    (OUT / "sizes.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    OUT.mkdir(exist_ok=True)
    write_files()
    write_sizes()
