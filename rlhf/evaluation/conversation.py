"""`rlhf chat`: a conversation with a model, and with a second one beside it if asked."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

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
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network
from rlhf.model.policy import load_causal_lm, stop_tokens
from rlhf.rollout.engine.sampler import LocalSampler
from rlhf.rollout.episodes.play import Player, Rules, play
from rlhf.rollout.episodes.world import World
from rlhf.rollout.sampling import Request, Session


@dataclass
class Speaker:
    """A model, with the conversation as it has had it."""

    name: str
    config: ChatConfig
    chat_format: ChatFormat
    network: Network
    world: World | None = None
    history: list[Message] = field(default_factory=list)
    shown: str = ""

    def __post_init__(self) -> None:
        self.chat_format, _ = cover(self.chat_format, ROLLOUT, ExampleTable.of([self.asking("Hello")]))
        self.sampler, self.reader = LocalSampler(self.network), ReplyReader(self.chat_format)
        self.rules = self.world and Rules.of(self.world, self.network, self.chat_format, self.config.max_new_tokens)

    def asking(self, text: str) -> Example:
        system = [{"role": "system", "content": self.config.system}] if self.config.system else []
        messages = [*system, *self.history, {"role": "user", "content": text}]
        return Example("This conversation", messages, conversational=True)

    def prepare(self, text: str, turn: int) -> Callable[[Callable[[], None]], None]:
        """Refuses a conversation that is too long. Otherwise returns a function that answers, redrawing as it goes."""
        example, seed, context = self.asking(text), (self.config.seed, turn), self.network.context_length
        if self.rules:
            player = Player(self.rules, self.rules.world.begin([(example, 0)])[0], seed)
            return partial(self._answer_with_tools, text, player, player.first_request())
        prompt = self.chat_format.prompt(example, context)
        return partial(self._answer, text, Request.within(context, prompt, self.config.max_new_tokens, seed))

    def _answer(self, text: str, request: Request, redraw: Callable[[], None]) -> None:
        with self._session() as session:
            ((completion,),) = session.submit([request])
            while session.has_work:
                session.step()
                self.shown = text_of([message := self.reader.message(completion)])
                redraw()
        self._remember(text, [message], completion.finished)

    def _answer_with_tools(self, text: str, player: Player, request: Request, redraw: Callable[[], None]) -> None:
        def show() -> None:
            is_writing = len(player.turns) > sum(each["role"] == "assistant" for each in player.messages)
            messages = player.messages + [self.reader.message(turn) for turn in player.turns[-1:] if is_writing]
            self.shown = "\n".join("→ " * (each["role"] == "tool") + text_of([each]) for each in messages)
            redraw()

        with self._session() as session:
            play(session, [(request, [player])], show)
        as_text = player.rules.turn_format.as_text
        messages = [
            each | {"content": as_text(each["content"])} if each["role"] == "tool" else each for each in player.messages
        ]
        self._remember(text, messages, player.turns[-1].finished and "tool_calls" not in player.messages[-1])

    def _session(self) -> AbstractContextManager[Session]:
        return self.sampler.open(1, self.config.temperature, stop_tokens(self.network, self.chat_format.tokenizer))

    def _remember(self, text: str, messages: list[Message], finished: bool) -> None:
        if self.chat_format.is_chat:  # any other model continues each line on its own
            self.history += [{"role": "user", "content": text}, *messages]
        if not finished:
            self.shown += " […]"


def load_speakers(config: ChatConfig, inputs: Mapping[str, Any]) -> list[Speaker]:
    model, baseline = inputs.get("model", config.model), inputs.get("baseline", config.baseline)
    world = World.of(config, inputs)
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
    chat_formats = {name: world.chat_format(each) if world else each for name, each in chat_formats.items()}
    distributed = Distributed(config)
    return [
        Speaker(name, config, chat_formats[name], load_causal_lm(each, chat_formats[name], distributed), world)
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
            answers = [speaker.prepare(text, turn) for speaker in speakers]
        except UserError as error:
            say(f"{error} /reset starts again.")
            continue
        for speaker in speakers:
            speaker.shown = ""
        with Live(
            console=console, get_renderable=lambda: _picture(speakers), auto_refresh=False, transient=True
        ) as live:
            for answer in answers:
                answer(live.refresh)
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
