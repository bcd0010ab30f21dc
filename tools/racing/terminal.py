"""A program in a pseudo-terminal, with enough of a screen to find text on it."""

import codecs
import os
import pty
import re
import select
import subprocess
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .runs import Failure

COLUMNS, ROWS = 120, 40
IDLE_PATIENCE_S, BUSY_PATIENCE_S = 10, 900
# A control sequence, an operating system command, or a character. A sequence that is cut off does not match.
PIECE = re.compile(r"\x1b\[(?P<csi>[0-?]*[ -/]*[@-~])|\x1b\].*?(?:\x07|\x1b\\)|\x1b[^\[\]]|(?P<character>[^\x1b])")
# The answer to a question about the kind of terminal, which the chat waits for at its start.
DEVICE_ATTRIBUTES = b"\x1b[?62c"


class Terminal:
    def __init__(self, master: int, pid: int) -> None:
        self.master = master
        self.pid = pid
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unparsed = ""
        self.cells: dict[tuple[int, int], str] = {}
        self.row = self.column = 1

    def screen(self) -> str:
        columns = range(1, COLUMNS + 1)
        rows = ("".join(self.cells.get((row, column), " ") for column in columns) for row in range(1, ROWS + 1))
        return "\n".join(row.rstrip() for row in rows)

    def draw(self, data: bytes) -> None:
        """The chat places the cursor before each run of text, so nothing here wraps or scrolls."""
        text, done = self.unparsed + self.decoder.decode(data), 0
        while piece := PIECE.match(text, done):
            done = piece.end()
            sequence, character = piece["csi"] or "", piece["character"] or ""
            if character >= " ":
                self.cells[self.row, self.column] = character
                self.column += 1
            elif place := re.fullmatch(r"(\d+);(\d+)H", sequence):
                self.row, self.column = int(place[1]), int(place[2])
            elif sequence == "2J":
                self.cells.clear()
            elif sequence == "c":
                os.write(self.master, DEVICE_ATTRIBUTES)
        self.unparsed = text[done:]

    def read(self, seconds: float) -> None:
        """Returns as soon as the program has drawn something."""
        if select.select([self.master], [], [], seconds)[0]:
            try:
                data = os.read(self.master, 1 << 16)
            except OSError:
                data = b""
            if not data:
                raise Failure(f"The chat ended. Its last screen was:\n{self.screen()}")
            self.draw(data)

    def pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.read(left)

    def press(self, keys: str) -> None:
        os.write(self.master, keys.encode())

    def type(self, text: str, seconds_per_key: float) -> None:
        for key in text:
            self.press(key)
            self.pause(seconds_per_key)

    def see(self, pattern: str) -> re.Match[str]:
        """Waits for the pattern, for as long as the program is at work."""
        used, checked = self.processor_ticks(), time.monotonic()
        while not (found := re.search(pattern, self.screen())):
            self.read(1)
            if time.monotonic() > checked + IDLE_PATIENCE_S:
                if used == self.processor_ticks():
                    raise Failure(f"The chat is idle, and its screen has no {pattern!r}:\n{self.screen()}")
                used, checked = self.processor_ticks(), time.monotonic()
        return found

    def processor_ticks(self) -> int:
        """The user and system time of all the program's threads."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def wait_until_idle(self) -> None:
        """Idle is a whole second without processor time."""
        deadline, used = time.monotonic() + BUSY_PATIENCE_S, -1
        while used != (used := self.processor_ticks()):
            if time.monotonic() > deadline:
                raise Failure(f"The chat still uses the processor after {BUSY_PATIENCE_S} s:\n{self.screen()}")
            self.pause(1)


@contextmanager
def started(command: list[str], folder: Path, variables: dict[str, str]) -> Iterator[Terminal]:
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (ROWS, COLUMNS))
    environment = os.environ | {"TERM": "xterm-256color"} | variables
    try:
        with subprocess.Popen(command, cwd=folder, env=environment, preexec_fn=lambda: os.login_tty(slave)) as program:
            os.close(slave)
            try:
                yield Terminal(master, program.pid)
            finally:
                program.kill()
    finally:
        os.close(master)
