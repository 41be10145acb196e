"""Generate the images in examples/images: python examples/draw_images.py"""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

CANVAS_SIZE = 896
OUTPUT_DIRECTORY = Path(__file__).parent / "images"


def draw_house_sketch() -> Image.Image:
    image = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), "white")
    draw = ImageDraw.Draw(image)
    rng = random.Random(1)
    polylines = [
        [(200, 430), (200, 760), (700, 760), (700, 430)],
        [(130, 440), (450, 150), (770, 440), (130, 440)],
        [(570, 255), (570, 160), (640, 160), (640, 320)],
        [(400, 760), (400, 570), (505, 570), (505, 760)],
        [(80, 765), (820, 762)],
    ]
    for x in (245, 555):
        polylines += [[(x, 510), (x + 105, 510), (x + 105, 615), (x, 615), (x, 510)]]
        polylines += [[(x + 52, 510), (x + 52, 615)], [(x, 562), (x + 105, 562)]]
    for polyline in polylines * 2:
        draw.line([(x + rng.gauss(0, 4), y + rng.gauss(0, 4)) for x, y in polyline], "#333333", 4)
    return image


def draw_cat_cartoon() -> Image.Image:
    image = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), "#bfe6ff")
    draw = ImageDraw.Draw(image)
    for sign in (-1, 1):
        draw.polygon([(448 + sign * x, y) for x, y in ((280, 420), (260, 110), (60, 270))], "orange", "black", 10)
        draw.polygon([(448 + sign * x, y) for x, y in ((245, 340), (238, 180), (130, 270))], "pink")
    draw.ellipse((140, 230, 756, 770), "orange", "black", 10)
    for sign in (-1, 1):
        x = 448 + sign * 125
        draw.ellipse((x - 58, 390, x + 58, 510), "#c8f080", "black", 8)
        draw.ellipse((x - 15, 402, x + 15, 498), "black")
        draw.arc((448 + sign * 50 - 50, 560, 448 + sign * 50 + 50, 660), 0, 180, "black", 8)
        for y_offset in (-50, 10, 70):
            draw.line((448 + sign * 150, 590 + y_offset / 3, 448 + sign * 400, 580 + y_offset), "black", 6)
    draw.polygon([(408, 550), (488, 550), (448, 605)], "#ff7090", "black", 6)
    return image


def draw_sailboat_painting() -> Image.Image:
    scene = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), "#f4c890")
    draw = ImageDraw.Draw(scene)
    draw.rectangle((0, 0, CANVAS_SIZE, 260), "#9fc0e0")
    draw.rectangle((0, 620, CANVAS_SIZE, CANVAS_SIZE), "#2a5f96")
    scene = scene.filter(ImageFilter.GaussianBlur(25))
    draw = ImageDraw.Draw(scene)
    draw.polygon([(440, 110), (440, 610), (190, 610)], "#fffaf0")
    draw.polygon([(470, 170), (470, 610), (700, 610)], "#d84a38")
    draw.line((455, 80, 455, 660), "#402818", 16)
    draw.polygon([(170, 645), (740, 645), (650, 750), (250, 750)], "#5a3018")
    image = scene.copy()
    rng = random.Random(2)
    draw = ImageDraw.Draw(image)
    for _ in range(9000):
        x, y, brightness_offset = rng.randrange(CANVAS_SIZE), rng.randrange(CANVAS_SIZE), rng.randint(-16, 16)
        colour = tuple(value + brightness_offset for value in scene.getpixel((x, y)))
        draw.line((x - 12, y + rng.randint(-4, 4), x + 12, y), colour, 8)
    return image


def draw_tree_pixels() -> Image.Image:
    image = Image.new("RGB", (28, 28), "#d8f0ff")
    draw = ImageDraw.Draw(image)
    rng = random.Random(3)
    draw.rectangle((0, 25, 27, 27), "#68b040")
    draw.rectangle((12, 14, 15, 25), "#704820")
    for box in ((7, 2, 20, 13), (3, 7, 14, 17), (13, 7, 24, 17)):
        draw.ellipse(box, "#2c8030")
    for _ in range(30):
        draw.point((rng.randint(7, 20), rng.randint(5, 15)), "#58b048")
    return image.resize((CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.NEAREST)


def draw_bicycle_icon() -> Image.Image:
    image = Image.new("RGBA", (CANVAS_SIZE, CANVAS_SIZE))
    draw = ImageDraw.Draw(image)
    for x in (220, 680):
        draw.ellipse((x - 165, 395, x + 165, 725), outline="black", width=22)
    frame = [(220, 560), (350, 340), (605, 340), (430, 560), (220, 560)]
    for polyline in (
        frame,
        [(430, 560), (330, 285)],
        [(680, 560), (575, 250), (660, 235)],
        [(275, 280), (395, 280)],
    ):
        draw.line(polyline, "black", 22, "curve")
    draw.ellipse((390, 520, 470, 600), "black")
    return image


def main() -> None:
    images = {
        "house-sketch.png": draw_house_sketch(),
        "cat-cartoon.png": draw_cat_cartoon(),
        "sailboat-painting.jpg": draw_sailboat_painting(),
        "tree-pixels.png": draw_tree_pixels(),
        "bicycle-icon.png": draw_bicycle_icon(),
    }
    for file_name, image in images.items():
        image.reduce(4).save(OUTPUT_DIRECTORY / file_name)


if __name__ == "__main__":
    main()
