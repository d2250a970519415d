"""The engine from turn to turn, against stock transformers reading each whole prompt afresh."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import tiny_model
from rlhf.rollout.engine import graphs
from rlhf.rollout.engine.sampler import LocalSampler
from rlhf.rollout.sampling import Request
from tests.rlhf.rollout.test_gpu_path import tracer
from tests.rlhf.support import network_of

STOPS = {2, *range(40, 60)}
FIRST = [Request([1, 20, 21, *range(30, 30 + length)], 5, (length,), may_continue=True) for length in (1, 9, 4)]


def episodes(sampler, turns, max_rows=None, response=3, temperature=1.0):
    """Members take different numbers of turns, and responses of different lengths, some of them late."""
    with sampler.open(3, temperature, STOPS, max_rows) as session:
        played = [[turn] for group in session.submit(FIRST) for turn in group]
        late = []
        while session.has_work:
            ended = session.step()
            due, late = late + ended[::2], ended[1::2]
            for turn in due:
                ((number, episode),) = [(number, each) for number, each in enumerate(played) if each[-1] is turn]
                if len(episode) == turns - number % 2:
                    session.release(turn)
                    continue
                prompt = turn.prompt + turn.tokens + [7] * (response + number % 3)
                episode.append(session.extend(turn, replace(FIRST[0], prompt=prompt, seed=(number, len(episode)))))
    return played


def assert_stock_logprobs(model, played):
    turns = [turn for episode in played for turn in episode]
    assert {turn.finished for turn in turns} == {True, False}
    found = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    assert_close(found, stock_logprobs(model, turns), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "phi3"])
def test_every_turn_has_stock_logprobs_whatever_the_schedule(family):
    sampler = LocalSampler(network_of(tiny_model(family)))
    together = episodes(sampler, 4)
    assert_stock_logprobs(tiny_model(family), together)
    for max_rows in (1, 4):
        alone = episodes(sampler, 4, max_rows)
        assert [each[-1].prompt + each[-1].tokens for each in alone] == [
            each[-1].prompt + each[-1].tokens for each in together
        ]


def test_the_store_grows_with_the_episodes():
    assert_stock_logprobs(tiny_model(), episodes(LocalSampler(network_of(tiny_model())), 5, response=90))


def test_a_graphs_spare_rows_and_extra_steps_leave_paused_episodes_alone(monkeypatch):
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 8)
    assert_stock_logprobs(tiny_model(), episodes(LocalSampler(network_of(tiny_model()), tracer([])), 3))


def test_no_token_goes_through_the_model_twice():
    network, sizes = network_of(tiny_model()), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    played = episodes(LocalSampler(network), 6, response=20)
    own_tokens = sum(len(each[-1]) - len(each[0].prompt) - 1 for each in played)
    assert sizes[0] == len(FIRST[1].prompt)  # The other two prompts are starts of this one.
    assert 0.9 * own_tokens < sum(sizes[1:]) <= own_tokens
