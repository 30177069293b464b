"""Real images, as Corral passes on no other."""

import base64
import io

from PIL import Image


def picture(format="png", size=(1, 1), **options):
    output = io.BytesIO()
    Image.new("RGB", size, "teal").save(output, format, **options)
    return output.getvalue()


PNG = picture()
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"
