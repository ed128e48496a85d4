"""Draw patches of print, as screens, scanners and phones show it, with the place of each line."""

import io
import math
import random
import re
import string
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from autov_cli.reader.strips import Line

SIDE = 320
COMMON_FONTS = r"Liberation|Nimbus|DejaVu|Carlito|Free(Mono|Sans)|Roboto"
OTHER_FONTS = (
    r"Caladea|OpenSans|OCRA|Inconsolata|3270|ComicNeue|Terminus|Hack|Anonymous|Quicksand|Oxygen|"
    r"Go-|JetBrains|C059|P052|URW|cmun(rm|bx|tt|ss|tb|ti|vt)|Mplus.*-(Regular|Medium|Bold)"
)
LANGUAGES = ("american-english",) * 5 + ("ngerman", "french", "spanish")
DIGITS = (
    *("#", "##", "###", "####", "#####", "######", "#.##", "##.##", "###.##", "#.##", "##.##"),
    *("$#.##", "$##.##", "#,###.##", "##,##", "#.###,##", "##/##/####", "#/##/##", "##-##-####"),
    *("##.##.####", "####-##-##", "##:##", "#:##:##", "(###) ###-####", "#%", "##.#%", "@###"),
    *("@@-#####", "@#@##", "@@#.##", "-#.##", "#@@#@@##", "##€"),
)


@cache
def words(language):
    """Short words are the commoner in print."""
    listed = Path("/usr/share/dict", language).read_text().split()
    return [w for w in listed if "'" not in w for _ in range(max(1, 9 - len(w)) ** 2 // 3 + 1)]


@cache
def fonts(pattern):
    paths = sorted(Path("/usr/share/fonts").rglob("*.[ot]tf"))
    named = [each for each in paths if re.match(pattern, each.name)]
    return [each for each in named if not re.search("Math|Thin|ExtraLight", each.name)]


@lru_cache(4000)
def font(path, size):
    face = ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
    return face, max(3, -face.getbbox("H", anchor="ls")[1])


def pick_font(capital):
    pattern = COMMON_FONTS if random.random() < 0.65 else OTHER_FONTS
    path = random.choice(fonts(pattern))
    if re.search("Ital|Obli", path.name):  # slanted print is rarer than slanted fonts
        path = random.choice(fonts(pattern))
    return font(path, round(capital / 0.7))


def phrase(letters):
    language, tokens = random.choice(LANGUAGES), []
    case = random.choice((str.upper, str.upper, str.title, str.title, str.lower, str.lower))
    while sum(map(len, tokens)) + len(tokens) < letters:
        if (kind := random.random()) < 0.3:
            signs = {"#": string.digits + "0", "@": string.ascii_uppercase}
            token = "".join(random.choice(signs.get(n, n)) for n in random.choice(DIGITS))
        elif kind < 0.34:
            token = random.choice("#&-/@*=:")
        else:
            token = case(random.choice(words(language)))
        tokens.append(
            random.choice(("{}",) * 14 + ("{}:", "{}:", "{},", "{}.", "({})")).format(token)
        )
    return " ".join(tokens)


def typeset(side, capital):
    """An ink mask with rows of print and rules, and each line with its text."""
    ink, lines = Image.new("L", (side, side)), []
    pen, base, density = ImageDraw.Draw(ink), random.uniform(0, 2 * capital), random.random()
    while base < side:
        face, height = pick_font(capital * random.choice((1, 1, 1, 1, 0.85, 1.2, 1.5)))
        pitch, ruled = height * random.choice((1.4, 1.6, 1.8, 2, 2.5, 3.2)), random.random() < 0.25
        for _ in range(random.randint(1, 4)):
            base, x = round(base + pitch), random.uniform(0, side * random.choice((0.05, 0.1, 0.5)))
            while base < side + height and (room := (side - x) / height / 0.8) > 3:
                text = phrase(random.uniform(1, min(room - 4, 28)))
                end = x + face.getlength(text)
                pen.text((x, base), text, 255, face, "ls")
                lines.append((Line(x, end, base - height / 2, 0, height), text))
                gap = height * random.uniform(2.2, 4 if density > 0.5 else 16)
                if ruled and random.random() < 0.4:
                    edge = end + random.uniform(0.4, 1.8) * height
                    pen.line((edge, base - pitch, edge, base + height / 2), 255, height // 9 + 1)
                x = end + gap
            if ruled:
                under = base + height * random.uniform(0.05, 0.45)
                ends = sorted(random.uniform(-side / 2, 1.5 * side) for _ in "ab")
                pen.line((ends[0], under, ends[1], under), 255, height // 9 + 1)
        if random.random() < 0.12:
            base += pitch
            pen.text((0, base), random.choice("-=*._|") * 80, 255, face, "ls")
        base += random.expovariate(1) * capital * (0.5 if density > 0.3 else 6)
    return ink, lines


def noise(size, grain):
    small = [max(2, round(each / grain)) for each in size]
    field = np.random.default_rng(random.getrandbits(32)).standard_normal(small[::-1], np.float32)
    return np.asarray(Image.fromarray(field).resize(size, Image.Resampling.BILINEAR))


def worn(ink, capital):
    """Strokes that a copier thickened or broke, or that a till printed in dots."""
    if (kind := random.random()) < 0.4:
        return ink
    soft = np.asarray(ink.filter(ImageFilter.GaussianBlur(capital * random.uniform(0.02, 0.06))))
    rough = soft * (1 + noise(ink.size, capital / 7) * random.uniform(0.05, 0.35))
    marks = (rough - random.uniform(35, 125)) * random.uniform(2, 8)
    if kind > 0.88:
        rows = np.arange(ink.height)[:, None] * 2 * math.pi / max(2.2, capital / 7)
        marks = marks.clip(0, 255) * (0.65 + 0.35 * np.sin(rows) * np.sin(rows.T))
    if random.random() < 0.3:
        marks = np.maximum(marks, (noise(ink.size, 2) > random.uniform(1.8, 2.8)) * 255)
    return Image.fromarray(marks.clip(0, 255).astype(np.uint8))


def scenery(photos):
    photo = random.choice(photos)
    side = min(*photo.size, SIDE / random.choice((0.8, 1, 1, 2, 4, 7)))
    left, top = (random.uniform(0, each - side) for each in photo.size)
    return photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))


def patch(capital, photos=()):
    """A grey square of SIDE pixels, and its lines. With `photos`, some lie on a card among them."""
    finer = random.choice((1, 1.5, 2) if capital < 10 else (1,))
    ink, lines = typeset(side := round(SIDE * finer), capital * finer)
    squeeze = random.choice((1, 1, 1, 0.9, 0.8, 0.65 if capital > 8 else 1))
    ink = worn(ink, capital * finer).resize((round(SIDE * squeeze), SIDE), Image.Resampling.BOX)
    ink, scale = ink.crop((0, 0, SIDE, SIDE)), SIDE / side
    lines = [
        (
            Line(
                n.left * scale * squeeze,
                n.right * scale * squeeze,
                n.y * scale,
                0,
                n.height * scale,
            ),
            text,
        )
        for n, text in lines
    ]
    lines = [(n, text if n.right < SIDE * squeeze else None) for n, text in lines]
    lines = [(n._replace(right=min(n.right, SIDE * squeeze)), text) for n, text in lines]
    paper = random.choice((255, random.uniform(110, 255)))
    ground = paper + noise(ink.size, random.uniform(30, 200)) * random.choice((0, 0, 5, 15))
    if photos and random.random() < 0.45:
        kept = lines[(first := random.randint(0, len(lines))) : first + random.randint(0, 4)]
        card = Image.new("L", ink.size)
        for line, _ in kept:
            pad = 0.9 * line.height
            ImageDraw.Draw(card).rectangle(
                (line.left - pad, line.y - pad, line.right + pad, line.y + pad), 255
            )
        lines, ink = kept, Image.composite(ink, card, card)
        card = card.filter(ImageFilter.BoxBlur(random.choice((0, 0, capital))))
        ground = np.where(np.asarray(card) > 0, ground, np.asarray(scenery(photos)))
    cover = np.asarray(ink, np.float32) / 255 * random.choice((1, 1, random.uniform(0.3, 1)))
    pixels = ground * (1 - cover)
    page = Image.fromarray(
        (255 - pixels if random.random() < 0.15 else pixels).clip(0, 255).astype(np.uint8)
    )
    page, lines = tilted(page, lines, random.gauss(0, random.choice((0, 0, 1, 2, 6))), round(paper))
    return photographed(page, capital), lines


def tilted(page, lines, degrees, fill):
    """A line that leaves the patch loses its text."""
    cos, sin, middle = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), SIDE / 2
    moved = []
    for line, text in lines:
        xs, y = np.array([line.left, line.right]) - middle, line.y - middle
        xs, ys = middle + xs * cos + y * sin, middle - xs * sin + y * cos
        is_whole = (
            min(*xs, *(ys - line.height / 2)) >= 0 and max(*xs, *(ys + line.height / 2)) <= SIDE
        )
        moved.append(
            (Line(*xs.tolist(), ys[0], -sin / cos, line.height), text if is_whole else None)
        )
    return page.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=fill), moved


def photographed(page, capital):
    if random.random() < 0.5:
        page = page.filter(ImageFilter.GaussianBlur(capital * random.uniform(0.02, 0.1)))
    if random.random() < 0.4:
        grainy = np.asarray(page) + noise(page.size, random.uniform(1, 3)) * random.uniform(1, 9)
        page = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
    if random.random() < 0.5:
        page.save(saved := io.BytesIO(), "JPEG", quality=random.randint(30, 90))
        page = Image.open(saved).convert("L")
    return page
