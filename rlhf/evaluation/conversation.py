"""`rlhf chat`: a conversation with a model, and with a second one beside it if asked."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import printable, say
from rlhf.config import ChatConfig
from rlhf.data.example import Example, Message, text_of
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat, with_format_of
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.chat.views import ROLLOUT
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.network import Network
from rlhf.model.policy import load_causal_lm, stop_tokens
from rlhf.rollout.engine.sampler import LocalSampler
from rlhf.rollout.sampling import Request


@dataclass
class Speaker:
    """A model, with the conversation as it has had it."""

    name: str
    config: ChatConfig
    chat_format: ChatFormat
    network: Network
    history: list[Message] = field(default_factory=list)
    shown: str = ""

    def __post_init__(self) -> None:
        self.chat_format, _ = cover(self.chat_format, ROLLOUT, ExampleTable.of([self.asking("Hello")]))
        self.sampler, self.reader = LocalSampler(self.network), ReplyReader(self.chat_format)

    def asking(self, text: str) -> Example:
        system = [{"role": "system", "content": self.config.system}] if self.config.system else []
        messages = [*system, *self.history, {"role": "user", "content": text}]
        return Example("This conversation", messages, conversational=True)

    def request(self, text: str, turn: int) -> Request:
        prompt = self.chat_format.prompt(self.asking(text), self.network.context_length)
        return Request.within(self.network.context_length, prompt, self.config.max_new_tokens, (self.config.seed, turn))

    def answer(self, text: str, request: Request, redraw: Callable[[], None]) -> None:
        stops = stop_tokens(self.network, self.chat_format.tokenizer)
        with self.sampler.open(1, self.config.temperature, stops) as session:
            ((completion,),) = session.submit([request])
            while session.has_work:
                session.step()
                self.shown = text_of([message := self.reader.message(completion)])
                redraw()
        if self.chat_format.is_chat:  # any other model continues each line on its own
            self.history += [{"role": "user", "content": text}, message]
        if not completion.finished:
            self.shown += " […]"


def load_speakers(config: ChatConfig, model: ModelSource, baseline: ModelSource) -> list[Speaker]:
    trained = Pretrained(model, config.trust_remote_code)
    sources = {"model": trained}
    if baseline != "":
        sources = {"baseline": Pretrained(baseline, config.trust_remote_code)} | sources
    elif config.compare:
        if not trained.start:
            raise UserError(
                "--compare needs a run folder that names the model it started from. Give --baseline instead."
            )
        sources = {"before": trained.start, "after": trained}
    shared = with_format_of(trained, config)  # A model with no record of its own is taken for this one's start.
    chat_formats = {
        name: ChatFormat.of(config if each.training_record and each is not trained else shared, each)
        for name, each in sources.items()
    }
    distributed = Distributed(config)
    return [
        Speaker(name, config, chat_formats[name], load_causal_lm(each, chat_formats[name], distributed))
        for name, each in sources.items()
    ]


def converse(speakers: list[Speaker], lines: Iterable[str]) -> None:
    console = Console()
    for turn, text in enumerate(filter(None, (line.strip() for line in lines))):
        if text == "/reset":
            for speaker in speakers:
                speaker.history.clear()
            continue
        try:
            requests = [speaker.request(text, turn) for speaker in speakers]
        except UserError as error:
            say(f"{error} /reset starts again.")
            continue
        for speaker in speakers:
            speaker.shown = ""
        with Live(
            console=console, get_renderable=lambda: _picture(speakers), auto_refresh=False, transient=True
        ) as live:
            for speaker, request in zip(speakers, requests, strict=True):
                speaker.answer(text, request, live.refresh)
        console.print(_picture(speakers), soft_wrap=len(speakers) == 1)


def typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        say("/reset starts again, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def _picture(speakers: list[Speaker]) -> Table | Text:
    replies = [Text(printable(speaker.shown)) for speaker in speakers]  # as Text, so that brackets are not markup
    if len(speakers) == 1:
        return replies[0]
    table = Table(*(Column(speaker.name, ratio=1, overflow="fold") for speaker in speakers), expand=True)
    table.add_row(*replies)
    return table
