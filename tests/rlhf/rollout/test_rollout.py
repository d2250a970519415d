import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import FAST_FAMILIES, STOCK_FAMILIES, tiny_model, tiny_tokenizer
from classic.runtime.errors import RunStopped
from rlhf.model.policy import stop_tokens
from rlhf.rollout.engine import sampler as engine
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.engine.scheduler import Scheduler
from rlhf.rollout.engine.store import bytes_per_token
from rlhf.rollout.sampling import Request, sample
from rlhf.types import Completion, Continuation
from tests.rlhf.support import network_of

FAMILIES = [*FAST_FAMILIES, *STOCK_FAMILIES]
STOPS = [2, *range(40, 50)]
REQUESTS = [Request([1, 20, 21, *range(30, 30 + length)], 14, (length,)) for length in (1, 9, 4, 0, 6)]


def tokens_of(groups):
    return [[completion.tokens for completion in group] for group in groups]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_equals_generate(family):
    stock = tiny_model(family)
    groups = generate(network_of(stock), REQUESTS, 1, 0, STOPS, max_rows=2)
    for request, (completion,) in zip(REQUESTS, groups, strict=True):
        output = stock.generate(torch.tensor([request.prompt]), max_new_tokens=14, eos_token_id=STOPS)
        assert completion.tokens == output[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_sampler_logprobs_equal_stock_ones(family):
    stock = tiny_model(family)
    groups = generate(network_of(stock), REQUESTS, 3, 0.7, STOPS, max_rows=5)
    assert len({len(each.tokens) for group in groups for each in group}) > 1
    for request, group in zip(REQUESTS, groups, strict=True):
        expected = stock_logprobs(stock, [Continuation(request.prompt, each.tokens) for each in group], 0.7)
        actual = torch.tensor([logprob for each in group for logprob in each.logprobs])
        assert_close(actual, expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_follows_the_models_distribution(family):
    stock, prompt, draws = tiny_model(family, vocab_size=16), [1, 5, 9], 3000
    (group,) = generate(network_of(stock), [Request(prompt, 2)], draws, 0.8, (), max_rows=draws)
    pairs = torch.cartesian_prod(torch.arange(16), torch.arange(16))
    logits = stock(torch.cat([torch.tensor([prompt]).expand(256, -1), pairs], 1)).logits[:, -3:-1]
    expected = draws * (logits / 0.8).softmax(-1).gather(2, pairs[..., None]).prod(1)[:, 0].detach()
    counts = torch.bincount(torch.tensor([16 * each.tokens[0] + each.tokens[1] for each in group]), minlength=256)

    common = expected >= 5
    cells = int(common.sum())
    chi_squared = ((counts - expected).square() / expected)[common].sum()
    assert chi_squared < cells + 4 * (2 * cells) ** 0.5


def test_a_token_of_probability_zero_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0.0, 1.0, -torch.inf]])
    tokens, logprobs = sample(logits, torch.tensor([[0.0, 1 - 2**-24]]), 0.5)
    assert tokens.tolist() == [[1, 2]]
    assert logprobs[0, 1].item() == pytest.approx(-0.1269, abs=1e-4)


@given(st.sampled_from([5, 128, 129, 1000]), st.integers(0, 2**16))
def test_drawing_by_blocks_inverts_the_whole_distribution(vocabulary, seed):
    generator = torch.Generator().manual_seed(seed)
    logits, uniforms = 3 * torch.randn(2, vocabulary, generator=generator), torch.rand(2, 50, generator=generator)
    logits[:, 1::3], uniforms[:, 0], uniforms[:, 1] = -torch.inf, 0, 1 - 2**-24
    tokens, logprobs = sample(logits, uniforms, 1.0)
    probabilities = logits.double().softmax(-1)
    ends, drawn = probabilities.cumsum(-1).gather(1, tokens), probabilities.gather(1, tokens)
    assert ((ends - drawn - 1e-6 <= uniforms) & (uniforms <= ends + 1e-6)).all()
    assert_close(logprobs, drawn.log().float())
    assert torch.equal(sample(logits, uniforms[:, :1], 0)[0][:, 0], logits.argmax(-1))


@pytest.mark.parametrize("max_rows", [1, 2, 7])
def test_samples_do_not_depend_on_the_schedule(max_rows):
    network = network_of(tiny_model())
    together = tokens_of(generate(network, REQUESTS, 4, 1.0, STOPS))
    assert tokens_of(generate(network, REQUESTS, 4, 1.0, STOPS, max_rows)) == together
    assert tokens_of(generate(network, REQUESTS[2:3], 4, 1.0, STOPS)) == together[2:3]


def test_the_seed_decides_and_the_global_generator_is_left_alone():
    network, state = network_of(tiny_model()), torch.get_rng_state()
    first, again, other = (tokens_of(generate(network, [Request([1], 9, (s,))], 2, 1.0, ())) for s in (0, 0, 1))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_each_prompt_is_computed_once_and_rows_are_kept_full():
    network, sizes = network_of(tiny_model()), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    groups = generate(network, [Request(list(range(4, 24)), 14)], 30, 1.0, STOPS, max_rows=4)
    assert sizes[0] == 20
    assert sum(sizes[1:]) == sum(len(each.tokens) - 1 for each in groups[0])
    assert set(sizes[1:-13]) == {4}


def test_the_store_stays_within_its_budget(monkeypatch):
    network, stores = network_of(tiny_model()), []
    expected = tokens_of(generate(network, REQUESTS, 4, 1.0, STOPS))
    budget, size_store = (
        100 * bytes_per_token(network.attention_shapes, network.dtype, network.device),
        engine.size_store,
    )
    monkeypatch.setattr(engine, "kv_budget", lambda network: budget)
    monkeypatch.setattr(engine, "size_store", lambda *args: stores.append(size_store(*args)) or stores[0])
    assert tokens_of(generate(network, REQUESTS, 4, 1.0, STOPS)) == expected
    assert sum(each.nbytes for layer in stores[0].layers.values() for each in vars(layer).values()) <= budget


def test_any_of_several_stop_ids_ends_a_reply():
    scheduler, completion = Scheduler({1, 106}, 1, 1), Completion([5], [])
    scheduler.add([(Request([5], 10), [completion])])
    (streams,) = scheduler.admit()
    for token in (7, 106):
        scheduler.record(streams, [[token]], [[0.0]])
    assert (completion.tokens, completion.finished, streams[0].is_done) == ([7, 106], True, True)


def test_stop_ids_come_from_the_checkpoint_and_the_tokenizer():
    model = tiny_model()
    model.generation_config.eos_token_id = [7, 9]
    assert stop_tokens(network_of(model), tiny_tokenizer()) == {2, 7, 9}


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_checkpoints_sampling_settings_never_reach_a_rollout(family):
    plain = tiny_model(family)
    opinionated = copy.deepcopy(plain)
    opinionated.generation_config.update(
        do_sample=True,
        top_k=1,
        temperature=0.1,
        repetition_penalty=9.0,
        min_new_tokens=12,
        suppress_tokens=STOPS,
    )
    expected, actual = (generate(network_of(model), REQUESTS, 3, 1.0, STOPS) for model in (plain, opinionated))
    assert actual == expected


def test_a_broken_model_is_not_sampled_from_in_silence():
    network = network_of(tiny_model())
    network.model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RunStopped, match="not finite"):
        generate(network, REQUESTS, 2, 1.0, STOPS)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_open_sampler_takes_new_requests_while_it_runs(family):
    network = network_of(tiny_model(family))
    requests = [Request([1, 5, 6, 7], 9, (0,)), Request([1, 8], 6, (1,)), Request([1, *range(4, 30)], 12, (2,))]
    with engine.LocalSampler(network).open(3, 1.0, ()) as session:
        groups = session.submit(requests[:1])
        session.step()
        groups += session.submit(requests[1:])  # The first fits the store, and the second has to wait for another.
        while session.has_work:
            session.step()
    assert tokens_of(groups) == tokens_of(generate(network, requests, 3, 1.0, ()))
