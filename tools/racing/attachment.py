"""The row that times the real chat from Enter to the first token, with and without reading ahead."""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from . import terminal
from .rounds import in_turn
from .runs import TOOLS, Failure, Race, Report, bring_into_page_cache
from .table import Figure, Line

TOKENS = 1500
QUESTION = "What is this text about?"
# 120 words a minute.
SECONDS_PER_KEY = 0.1
FOOTER = r"prompt ([\d,]+) \(([\d,]+) cached\)"
WAIT = Figure("wait_s", "s", digits=2)
AHEAD, COLD = "sconce", "sconce, no reading ahead"


def attachment(race: Race, file: Path) -> str:
    """The start of prose.txt, with TOKENS tokens give or take a few."""

    def prompt_tokens(text: str) -> int:
        return len(race.ours("ask", "-m", file, text, "--dry-run")["tokens"])

    prose, template_tokens = (TOOLS / "prose.txt").read_text(), prompt_tokens(".") - 1
    length = len(prose)
    for _ in range(3):
        length = length * TOKENS // (prompt_tokens(prose[:length]) - template_tokens)
    return prose[:length]


def first_token(race: Race, file: Path, text: str, read_ahead: bool) -> Report:
    """A reply is limited to one token, so its footer appears with that token."""
    with TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "essay.txt").write_text(text)
        (home / "config.toml").write_text(f"cache_limit_gb = 0\nread_ahead = {json.dumps(read_ahead)}\n")
        source = json.dumps(str(file.absolute()), ensure_ascii=False)
        (home / "models.toml").write_text(f"[models.raced]\nsource = {source}\nmax_tokens = 1\n")
        command = [str(race.binary), "raced", "--device", "cpu", "--threads", str(race.threads)]
        with terminal.started(command, home, {"SCONCE_HOME": folder}) as chat:
            chat.see("Loaded raced")
            # Ctrl+O unfolds the footer's figures.
            chat.press("\x0f")
            chat.type("/attach essay.txt", SECONDS_PER_KEY)
            chat.press("\r")
            chat.wait_until_idle()
            chat.type(QUESTION, SECONDS_PER_KEY)
            began = time.perf_counter()
            chat.press("\r")
            footer = chat.see(FOOTER)
            wait = time.perf_counter() - began
    prompt, cached = (int(count.replace(",", "")) for count in footer.groups())
    if prompt < TOKENS:
        raise Failure(f"The file was not attached: the prompt has only {prompt} tokens.")
    if cached and not read_ahead:
        raise Failure(f"{cached} tokens were read ahead, although the setting is off.")
    return {WAIT.key: wait, "prompt": prompt, "cached": cached}


def read_ahead(race: Race, file: Path) -> Iterator[Line]:
    bring_into_page_cache(file)
    chat = partial(first_token, race, file, attachment(race, file))
    rounds = in_turn({AHEAD: partial(chat, True), COLD: partial(chat, False)}, race.schedule, least=1)
    note = "{cached:,} of {prompt:,} tokens read ahead".format_map(rounds[0][AHEAD])
    yield Line(f"Enter to first token, with a {TOKENS:,}-token attachment", WAIT, rounds, AHEAD, COLD, note)
