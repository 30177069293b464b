"""Scales down the image on stdin. Arguments: Pillow's folder, the longest side, the most bytes."""

import io
import resource
import sys

_MEMORY_BYTES = 2 << 30


def main() -> None:
    folder, side, most = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    sys.path.append(folder)
    from PIL import Image, ImageOps

    given = Image.open(io.BytesIO(sys.stdin.buffer.read()), formats=("PNG", "JPEG", "GIF", "WEBP"))
    image = ImageOps.exif_transpose(given)
    if image.mode.startswith("I"):  # Converting 16 bits would clip them.
        image = image.convert("I").point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    format = "JPEG" if given.format == "JPEG" else "PNG"
    while True:
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
        output = io.BytesIO()
        image.save(output, format, quality=85)
        if output.tell() <= most:
            sys.stdout.buffer.write(output.getvalue())
            return
        if format == "PNG" and image.mode == "RGB":
            format = "JPEG"
        else:
            side = max(image.size) * 3 // 4


if __name__ == "__main__":
    main()
