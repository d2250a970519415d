"""Play episodes: the model takes a turn, its tools or its environment respond, and so on until the end."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.system.signals import interruptible
from rlhf.data.example import Example, Message
from rlhf.model.chat.calls import CallReader, MalformedCall
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.chat.turns import TurnFormat
from rlhf.model.network import Network
from rlhf.model.policy import stop_tokens
from rlhf.rewards.user_code import as_future
from rlhf.rollout.episodes.environments import read_reward, read_transition
from rlhf.rollout.episodes.tools import Result
from rlhf.rollout.episodes.world import Scene, World
from rlhf.rollout.sampling import Request, Session
from rlhf.types import Completion, Episode, Tokens, Trajectory

# Responses that come this soon are taken in a fixed order, so that batches, and with them rounding, repeat exactly.
_SECONDS_OF_PATIENCE = 0.25
_MALFORMED = "The tool call could not be read. Write it in the format that was shown."


@dataclass(frozen=True)
class Rules:
    """What all the episodes of a rollout share."""

    world: World
    turn_format: TurnFormat
    replies: ReplyReader
    calls: CallReader | None
    context_length: int
    max_new_tokens: int
    room: int = 0
    """More tokens for each turn, for a model that is given room to finish."""

    @classmethod
    def of(cls, world: World, network: Network, chat_format: ChatFormat, max_new_tokens: int) -> "Rules":
        turn_format = TurnFormat(chat_format, stop_tokens(network, chat_format.tokenizer))
        calls = CallReader(chat_format) if world.tool_names else None
        return cls(world, turn_format, ReplyReader(chat_format), calls, network.context_length, max_new_tokens)


@dataclass(eq=False)
class Player:
    """One episode under way."""

    rules: Rules
    scene: Scene
    seed: tuple[int, ...]
    member: int = 0
    """Its place in its group."""
    turns: list[Completion] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)

    def __post_init__(self) -> None:
        names = self.rules.world.tool_names
        counts = [f"{kind}/{name}" for name in names for kind in ("calls", "errors")]
        counts += ["unknown_calls", "malformed_calls"] * bool(names) + [
            "responses_cut",
            "out_of_turns",
            "out_of_context",
        ]
        self.episode = Episode(
            self.seed, member=self.member, counts=dict.fromkeys(counts, 0), environment=self.scene.environment
        )
        self._latest_context: Tokens = []
        self._is_calling = False

    def first_request(self) -> Request:
        rules, turn_format = self.rules, self.rules.turn_format
        prompt = self._latest_context = turn_format.opening(self._opening(turn_format.as_text))
        if len(prompt) >= rules.context_length:
            raise UserError(
                f"{self.scene.example.place}: with its tools and first observation, the prompt has {len(prompt):,} "
                f"tokens, which leaves no room to answer in the model's context of {rules.context_length:,}."
            )
        per_member = Request.within(rules.context_length, prompt, rules.max_new_tokens).max_new_tokens
        return replace(self._request(prompt, self.seed), skipped_draws=self.member * per_member)

    def act(self) -> Future[Any] | None:
        """Pass on the turn that has just ended. Returns the response to come, or None if the episode is over."""
        scene, turn, tools = self.scene, self.turns[-1], self.scene.example.template_kwargs.get("tools", [])
        call, is_malformed = None, False
        if self.rules.calls and turn.finished:
            try:
                call = self.rules.calls.message(turn, self._latest_context, tools)
            except MalformedCall:
                is_malformed = True
        self.messages.append(message := call or self.rules.replies.message(turn))
        if is_malformed:
            self.episode.counts["malformed_calls"] += 1
        if not turn.finished and len(turn) >= self.rules.context_length:
            self.episode.counts["out_of_context"] = 1
        self.episode.rewards += [0.0] * scene.is_stepped
        self._is_calling = bool(call) or is_malformed
        if self._is_calling and len(self.turns) == self.rules.world.max_turns:  # No turn is left to read a result.
            self._stop_at("out_of_turns", turn.prompt + turn.tokens)
            return None
        if is_malformed:
            return as_future([Result.error("error", _MALFORMED)])
        if call:
            with scene.generators if scene.generators and not scene.toolbox.timeout else nullcontext():
                return scene.toolbox.start(call["tool_calls"])
        if not scene.is_stepped:
            return None
        scene.actions.append(message["content"])
        with scene.in_environment("step"):
            return as_future(scene.environment.step(message["content"]))

    def observe(self, response: Future[Any]) -> Request | None:
        """The request for the next turn, or None if the episode is over."""
        episode, turn, is_truncated = self.episode, self.turns[-1], False
        if self._is_calling:
            responses = [self._tool_message(result, number) for number, result in enumerate(response.result())]
        else:
            with self.scene.in_environment("step"):
                transition = read_transition(response.result())
            episode.rewards[-1], is_truncated = transition.reward, transition.truncated
            episode.success = episode.success if transition.is_success is None else float(transition.is_success)
            episode.last_observation = self._shortened(transition.observation)
            if transition.terminated:
                return None
            responses = [{"role": "user", "content": episode.last_observation}]

        self._latest_context = self.rules.turn_format.after(turn, self.scene.example, responses)
        prompt = turn.prompt + turn.tokens + self._latest_context
        if len(prompt) >= self.rules.context_length:
            self._stop_at("out_of_context", turn.prompt + turn.tokens)
        elif is_truncated or len(self.turns) == self.rules.world.max_turns:
            self._stop_at(None if is_truncated else "out_of_turns", prompt)
        else:
            self.messages += responses
            episode.last_observation = ""
            return self._request(prompt, (*self.seed, 1 + self.member, len(self.turns)))
        return None

    def trajectory(self) -> Trajectory:
        if not self.scene.is_stepped and hasattr(self.scene.environment, "get_reward"):
            with self.scene.in_environment("get_reward"):
                if (reward := as_future(self.scene.environment.get_reward()).result()) is not None:
                    self.episode.rewards = [0.0] * (len(self.turns) - 1) + [read_reward(reward)]
        return Trajectory(self._opening(str), self.turns, self.messages, episode=self.episode)

    def _opening(self, guard: Callable[[str], str]) -> Example:
        *earlier, last = (example := self.scene.example).prompt
        content = last["content"] + guard(self.scene.first_observation)
        return replace(example, prompt=[*earlier, last | {"content": content}])

    def _request(self, prompt: Tokens, seed: tuple[int, ...]) -> Request:
        request = Request.within(self.rules.context_length, prompt, self.rules.max_new_tokens + self.rules.room, seed)
        return replace(request, may_continue=True)

    def _stop_at(self, limit: str | None, state: Tokens) -> None:
        """An environment's episode is then truncated. One that has only tools is scored as it stands."""
        if limit:
            self.episode.counts[limit] = 1
        if self.scene.is_stepped:
            self.episode.unfinished_state = state[: self.rules.context_length - 1]

    def _tool_message(self, result: Result, number: int) -> Message:
        counts = self.episode.counts
        if "tool_calls" in self.messages[-1] and result.name in self.scene.toolbox.tools:
            counts[f"calls/{result.name}"] += 1
            counts[f"errors/{result.name}"] += result.failed
        elif "tool_calls" in self.messages[-1]:
            counts["unknown_calls"] += 1
        text = self._shortened(result.text)
        return {"role": "tool", "name": result.name, "tool_call_id": f"call{number:05}", "content": text}

    def _shortened(self, text: str) -> str:
        if (excess := len(text) - (limit := self.rules.world.config.max_response_length)) > 0:
            self.episode.counts["responses_cut"] += 1
            text = f"{text[:limit]}\n[{excess:,} more characters were left out]"
        return text.encode(errors="replace").decode()  # A tokenizer refuses half of a surrogate pair.


def play(
    session: Session, groups: Sequence[tuple[Request, Sequence[Player]]], on_step: Callable[[], object] = bool
) -> None:
    """Play every episode to its end. Each group starts from its request, and then its members go their own ways."""
    decoding: dict[int, Player] = {}
    responses: dict[Player, Future[Any]] = {}

    def take_turn(player: Player, turn: Completion) -> None:
        player.turns.append(turn)
        decoding[id(turn)] = player

    for (_, players), turns in zip(groups, session.submit([request for request, _ in groups]), strict=True):
        for player, turn in zip(players, turns, strict=True):
            take_turn(player, turn)
    patience = _SECONDS_OF_PATIENCE
    while decoding or responses:
        for turn in session.step():
            player = decoding.pop(id(turn))
            if response := player.act():
                responses[player] = player.scene.response = response
            else:
                session.release(turn)
        on_step()
        # A pass over the weights for a few responses would slow the others, so they go in once they are half of all.
        if not responses or len(responses) < session.busy:
            continue
        with interruptible("A tool or an environment"):
            if wait(responses.values(), patience).not_done:
                patience = 0  # The order now depends on timing in any case.
                wait(responses.values(), 0 if session.busy else None, FIRST_COMPLETED)
        for player in [each for each, response in responses.items() if response.done()]:
            if request := player.observe(responses.pop(player)):
                take_turn(player, session.extend(player.turns[-1], request))
            else:
                session.release(player.turns[-1])
