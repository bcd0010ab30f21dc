"""Make the pictures in docs/ from the real program, through tmux.

python3 tools/screenshot.py target/release/sconce SmolLM3-3B-Q4_K_M.gguf docs
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from unicodedata import east_asian_width

COLUMNS, ROWS = 80, 24
CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 20, 18
DARK, LIGHT = ("#dcdfe4", "#16181d"), ("#24292f", "#ffffff")
FONTS = "ui-monospace,SFMono-Regular,Menlo,Consolas,DejaVu Sans Mono,monospace"
SWITCHES = {"1": "bold", "3": "italic", "4": "underline", "7": "reverse"}
SWITCHES_OFF = {"22": "bold", "23": "italic", "24": "underline", "27": "reverse"}
QUESTION = "Write a Python function that tests for a palindrome. Be brief."
PATIENCE_S = 900


@dataclass(frozen=True)
class Pen:
    color: str | None = None
    background: str | None = None
    switches: frozenset[str] = frozenset()

    def after(self, sequence: str) -> "Pen":
        """Apply the codes of one SGR sequence. Colours must be 24-bit."""
        pen, codes = self, iter(sequence.split(";"))
        for code in codes:
            if code in ("38", "48"):
                _, *rgb = (int(next(codes)) for _ in range(4))
                color = "#" + bytes(rgb).hex()
                pen = replace(pen, color=color) if code == "38" else replace(pen, background=color)
            elif code in ("", "0"):
                pen = Pen()
            elif code in ("39", "49"):
                pen = replace(pen, color=None) if code == "39" else replace(pen, background=None)
            elif code in SWITCHES:
                pen = replace(pen, switches=pen.switches | {SWITCHES[code]})
            elif code in SWITCHES_OFF:
                pen = replace(pen, switches=pen.switches - {SWITCHES_OFF[code]})
        return pen


def cells(text: str) -> int:
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text)


def runs(capture: str) -> Iterator[tuple[int, int, str, Pen]]:
    """The row, column, text and pen of each stretch of one style."""
    pen = Pen()
    for row, line in enumerate(capture.splitlines()):
        column = 0
        for sequence, text in re.findall(r"\x1b\[([\d;]*)m|(─+|[^\x1b─]+)", line):
            if text:
                yield row, column, text, pen
                column += cells(text)
            else:
                pen = pen.after(sequence)


def to_svg(capture: str, columns: int, terminal: tuple[str, str]) -> str:
    """`terminal` is its own foreground and background."""
    width, height = columns * CELL_WIDTH + 2 * MARGIN, len(capture.splitlines()) * CELL_HEIGHT + 2 * MARGIN
    shapes = [f'<rect width="{width}" height="{height}" rx="8" fill="{terminal[1]}"/>']
    for row, column, text, pen in runs(capture):
        x, y, length = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT, cells(text) * CELL_WIDTH
        color, background = pen.color or terminal[0], pen.background
        if "reverse" in pen.switches:
            color, background = background or terminal[1], color
        if background:
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="{CELL_HEIGHT}" fill="{background}"/>')
        if text.startswith("─"):
            shapes.append(f'<path d="M{x} {y + CELL_HEIGHT / 2 + 0.5}h{length}" stroke="{color}"/>')
            continue
        # Placing each word keeps the columns true in any font.
        for word in re.finditer(r"\S+(?: \S+)*", text):
            left, extent = x + cells(text[: word.start()]) * CELL_WIDTH, cells(word[0]) * CELL_WIDTH
            style = f' class="{" ".join(sorted(pen.switches))}"' if pen.switches else ""
            place = f'x="{left}" y="{y + CELL_HEIGHT - 5}" textLength="{extent}"'
            shapes.append(f'<text {place} fill="{color}"{style}>{escape(word[0])}</text>')
    styles = ".bold{font-weight:bold}.italic{font-style:italic}.underline{text-decoration:underline}"
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{FONTS}" font-size="15">'
    return "\n".join([opening, f"<style>{styles}</style>", *shapes, "</svg>\n"])


@dataclass
class Tmux:
    """A server of its own, with one pane."""

    socket: Path

    def run(self, *arguments: str) -> str:
        command = ["tmux", "-u", "-f", "/dev/null", "-S", str(self.socket), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def see(self, text: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while text not in (screen := self.run("capture-pane", "-p")):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no {text!r} on\n{screen}")
            time.sleep(0.2)

    def send(self, text: str, result: str) -> None:
        self.run("send-keys", "-l", text)
        self.see(text)
        self.run("send-keys", "Enter")
        self.see(result)

    def save(self, path: Path) -> None:
        path.write_text(to_svg(self.run("capture-pane", "-p", "-e", "-N"), COLUMNS, DARK), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sconce", type=Path)
    parser.add_argument("model", type=Path, help="SmolLM3-3B, as a folder or a GGUF file")
    parser.add_argument("output", type=Path, help="the folder for chat.svg and picker.svg")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as home:
        entry = f"[models.smollm3-3b]\nsource = '{arguments.model.absolute()}'\nseed = 1\n"
        Path(home, "models.toml").write_text(entry, encoding="utf-8")
        Path(home, "config.toml").write_text('theme = "dark"\ncache_limit_gb = 0\n', encoding="utf-8")
        # With a home folder of its own, the picker lists none of the models of whoever makes the pictures.
        folders = [f"{name}={home}" for name in ("HOME", "SCONCE_HOME", "HF_HUB_CACHE")]
        command = ["env", *folders, "COLORTERM=truecolor", "NO_COLOR=", str(arguments.sconce.resolve())]
        tmux = Tmux(Path(home, "tmux"))
        tmux.run("new-session", "-d", "-x", str(COLUMNS), "-y", str(ROWS), *command, "smollm3-3b")
        try:
            tmux.see("Send a message")
            tmux.send(QUESTION, "tok/s")
            tmux.save(arguments.output / "chat.svg")
            tmux.send("/model", "tokens a second")
            tmux.save(arguments.output / "picker.svg")
        finally:
            tmux.run("kill-session")


if __name__ == "__main__":
    main()
