"""Small aligned corpora."""

import soundfile

from tests.speech_files import tone

PHONES = [("", 0.2), ("B", 0.3), ("IY1", 0.5), ("", 0.6), ("ʃ", 0.7), ("", 0.9), ("AA1", 1.1), ("", 1.2)]
WORDS = [("", 0.2), ("bee", 0.5), ("", 0.6), ('"sh"', 0.7), ("", 0.9), ("ah", 1.1), ("", 1.2)]


def textgrid(phones=PHONES, words=WORDS, short=False):
    """From (label, end) pairs."""
    end = phones[-1][1]
    lines = ["xmin = 0", f"xmax = {end}", "tiers? <exists>", "size = 2", "item []:"]
    for number, (name, tier) in enumerate({"words": words, "phones": phones}.items(), 1):
        lines += [f"item [{number}]:", 'class = "IntervalTier"', f'name = "{name}"', "xmin = 0", f"xmax = {end}"]
        lines.append(f"intervals: size = {len(tier)}")
        for index, (label, stop) in enumerate(tier):
            start, label = tier[index - 1][1] if index else 0, label.replace('"', '""')
            lines += [f"intervals [{index + 1}]:", f"xmin = {start}", f"xmax = {stop}", f'text = "{label}"']
    if short:
        lines = [line.rpartition(" = ")[2].removeprefix("tiers? ") for line in lines if not line.endswith(":")]
    return "\n".join(['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *lines, ""])


def write_aligned(folder, name="one", hertz=300, seconds=1.2, encoding="utf-8", **grid):
    folder.mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / f"{name}.wav", tone(hertz, seconds), 16000)
    (folder / f"{name}.TextGrid").write_text(textgrid(**grid), encoding=encoding)
    return folder
