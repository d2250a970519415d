"""All that a model can act on: tools, a text environment, or the environments of TRL's `environment_factory`."""

import copy
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from classic.runtime.errors import RunStopped, UserError
from classic.runtime.logging.terminal import name_of
from classic.runtime.system.seeding import GlobalGenerators
from classic.runtime.system.signals import interruptible
from rlhf.config import ToolConfig
from rlhf.data.cells import brief, is_blank
from rlhf.data.columns import listing
from rlhf.data.example import Example, Message, assistant
from rlhf.model.chat.calls import CONVERSATION_WITH_A_CALL, CallReader
from rlhf.model.chat.coverage import Forms
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.views import ROLLOUT
from rlhf.rewards.user_code import as_future, describe_error, fingerprint_of, load_callable
from rlhf.rollout.episodes.environments import factory_of, read_start, reset_arguments
from rlhf.rollout.episodes.tools import Tool, Toolbox, schemas_of

Factory = Callable[[], Any]
_TURNS_WITH_TOOLS, _TURNS_IN_AN_ENVIRONMENT = 10, 100


@dataclass
class Scene:
    """One episode's own part of the world."""

    example: Example
    """With the tools' schemas, and without the first observation."""
    seed: int
    toolbox: Toolbox
    environment: Any = None
    is_stepped: bool = False
    """Whether the environment has gymnasium's `step`. One of TRL's has tools instead."""
    first_observation: str = ""
    actions: list[str] = field(default_factory=list)
    response: Future[Any] | None = None
    """The latest that was asked for."""

    def __post_init__(self) -> None:
        self.generators = GlobalGenerators(self.seed) if self.environment is not None else None

    @contextmanager
    def in_environment(self, method: str) -> Iterator[None]:
        """Its draws from the global generators are its own, and an error in it is told with the episode so far."""
        assert self.generators
        with _blaming(self.environment, lambda: self._whereabouts(method)), self.generators:
            yield

    def _whereabouts(self, method: str) -> str:
        lines = [f"in {method}, in the episode of {self.example.place} with the seed {self.seed}"]
        lines += [f"  turn {turn}: {action[:300]!r}" for turn, action in enumerate(self.actions, 1)][-20:]
        return "\n".join(lines)


class World:
    @classmethod
    def of(cls, config: ToolConfig, inputs: Mapping[str, Any]) -> "World | None":
        """From the objects in `inputs`, or else from the config's names. None if there is nothing to act on."""
        given = inputs.get("tools", config.tools)
        given = [given] if isinstance(given, str) or callable(given) else given
        tools = [each if callable(each) else load_callable(str(each), "--tools") for each in given]
        env, factory = inputs.get("env", getattr(config, "env", "") or None), inputs.get("environment_factory")
        if env is not None and factory:
            raise UserError("Give either env or environment_factory, and not both.")
        if env is not None:
            factory = factory_of(env)
        factories = dict(factory) if isinstance(factory, Mapping) else {None: factory} if factory else {}
        if not (tools or factories):
            return None
        world = cls(config, tools, factories, is_stepped=env is not None)
        if isinstance(env, str) or inspect.isfunction(env):  # One class may serve several of these.
            name = env.rpartition(".py:")[2] if isinstance(env, str) else name_of(env)
            world.description = (
                world.description if world.description.startswith(name) else f"{name}, {world.description}"
            )
        return world

    def __init__(
        self, config: ToolConfig, tools: Sequence[Tool], factories: Mapping[str | None, Factory], *, is_stepped: bool
    ) -> None:
        self.config, self.tools, self.factories, self.is_stepped = config, tools, factories, is_stepped
        self.max_turns = config.max_turns or (_TURNS_IN_AN_ENVIRONMENT if is_stepped else _TURNS_WITH_TOOLS)
        self._made: list[Any] = []
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        self._lent: list[tuple[str | None, Scene]] = []
        samples = {name: self._make(name) for name in factories}
        for name, sample in samples.items():
            self._idle[name].append(sample)
        self.schemas = {name: schemas_of(self._tools_of(each)) for name, each in (samples or {None: None}).items()}
        self.tool_names = list({each["function"]["name"]: None for listed in self.schemas.values() for each in listed})
        self.pays = is_stepped or any(hasattr(each, "get_reward") for each in samples.values())
        kinds: list[Any] = [type(getattr(each, "unwrapped", each)) for each in samples.values()]
        self.description = f"{', '.join([*map(name_of, kinds), *self.tool_names])}; up to {self.max_turns} turns"
        self.fingerprint = " ".join(map(fingerprint_of, [*kinds, *factories.values(), *tools]))
        if is_stepped:
            weakref.finalize(self, _close, self._made)

    def chat_format(self, own: ChatFormat) -> ChatFormat:
        """With a chat template that shows the tools, their calls and their results."""
        if not self.tool_names:
            return own
        if not own.is_chat:
            raise UserError("Tools need a chat template. Leave out --raw-text, or give one with --chat-template.")
        (forms := Forms(own, ROLLOUT)).add(CONVERSATION_WITH_A_CALL)
        chat_format, findings = forms.best_template()
        if problem := next(iter(findings.values())).problem:
            raise UserError(f"{problem} Give a template that has tools with --chat-template.")
        CallReader(chat_format)  # It refuses a template whose calls it cannot read, before any weights are loaded.
        return chat_format

    def begin(self, starts: Sequence[tuple[Example, int]]) -> list[Scene]:
        """A scene for each row and seed. The last call's environments are used again, if no call still runs in them."""
        for name, scene in reversed(self._lent):
            if not scene.toolbox.has_stray_call and (not scene.response or scene.response.done()):
                self._idle[name].append(scene.environment)
        self._lent = []
        return [self._scene(example, seed) for example, seed in starts]

    @property
    def sample_reply(self) -> list[Message]:
        """Several turns, as an episode's are."""
        calling, stepping = CONVERSATION_WITH_A_CALL.prompt[1:], [assistant("Hello"), {"role": "user", "content": "On"}]
        return [*calling * bool(self.tool_names), *stepping * self.is_stepped, assistant("Goodbye")]

    def with_tools(self, example: Example) -> Example:
        """With all of the tools' schemas, unless the row lists its own choice of them."""
        schemas, listed = self.schemas[self._name_in(example)], example.template_kwargs.get("tools", ())
        if not schemas:
            return example
        if absent := {each["function"]["name"] for each in listed} - {each["function"]["name"] for each in schemas}:
            raise UserError(f"{example.place}: the row lists the tool {min(absent)!r}, which is not among --tools.")
        return replace(example, template_kwargs=example.template_kwargs | {"tools": listed or schemas})

    def _scene(self, example: Example, seed: int) -> Scene:
        name, environment = self._name_in(example), None
        if self.factories:
            environment = self._idle[name].pop() if self._idle[name] else self._make(name)
        example = self.with_tools(example)
        offered = {each["function"]["name"] for each in example.template_kwargs.get("tools", ())}
        tools = {tool.__name__: tool for tool in self._tools_of(environment) if tool.__name__ in offered}
        scene = Scene(example, seed, Toolbox(tools, self.config.tool_timeout), environment, self.is_stepped)
        if environment is not None:
            self._lent.append((name, scene))
            self._reset(scene, name)
        return scene

    def _reset(self, scene: Scene, name: str | None) -> None:
        example, environment = scene.example, scene.environment
        with scene.in_environment("reset"):
            if self.is_stepped:
                arguments = reset_arguments(environment, scene.seed, example.columns)
                text = read_start(as_future(environment.reset(**arguments)).result())
            else:
                row = {key: cell for key, cell in example.columns.items() if name is None or key != "environment"}
                text = as_future(environment.reset(**copy.deepcopy(row))).result() or ""
                if not isinstance(text, str):
                    raise TypeError(f"`reset` should return text or None, but returned {brief(text)}")
        scene.first_observation = text
        if self.is_stepped or (text and is_blank(example.columns.get("prompt"))):  # Then it takes the prompt's place.
            scene.first_observation += f" {example.suffix}" if example.suffix else ""
            system = [each for each in example.prompt[:1] if each["role"] == "system"]
            scene.example = replace(example, prompt=[*system, {"role": "user", "content": ""}], prefilled=False)
        elif not example.has_prompt:
            raise UserError(f"{example.place} has no prompt, and the environment's `reset` returns none.")

    def _name_in(self, example: Example) -> str | None:
        if None in self.schemas:
            return None
        if not isinstance(name := example.columns.get("environment"), str) or name not in self.factories:
            choices = listing(map(str, self.factories))
            raise UserError(f"{example.place}: 'environment' is {brief(name)}, but should be one of {choices}.")
        return name

    def _make(self, name: str | None) -> Any:
        factory = self.factories[name]
        with _blaming(factory.func if isinstance(factory, partial) else factory, lambda: "as it was made"):
            made = factory()
        for method in ("reset", "step") if self.is_stepped else ("reset",):
            if not callable(getattr(made, method, None)):
                raise UserError(f"The environment {name_of(type(made))} has no `{method}` method.")
        if any(made is each for each in self._made[:1] + self._made[-1:]):
            raise UserError("Each episode needs an environment of its own, but the same object is returned each time.")
        self._made.append(made)
        return made

    def _tools_of(self, environment: Any) -> list[Tool]:
        members = [] if self.is_stepped else inspect.getmembers(type(environment), inspect.isfunction)
        names = [name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [*self.tools, *(getattr(environment, name) for name in names)]


@contextmanager
def _blaming(culprit: Any, whereabouts: Callable[[], str]) -> Iterator[None]:
    try:
        with interruptible("The environment"):
            yield
    except (UserError, RunStopped):
        raise
    except (Exception, SystemExit) as error:
        name = getattr(culprit, "__name__", type(getattr(culprit, "unwrapped", culprit)).__name__)
        raise UserError(f"The environment {name} failed with {describe_error(error)} {whereabouts()}") from error


def _close(environments: list[Any]) -> None:
    for environment in environments:
        getattr(environment, "close", bool)()
