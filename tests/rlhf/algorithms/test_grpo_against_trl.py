"""TRL samples a batch and scores it. Our loss and gradient on that batch must be TRL's."""

import datasets
import pytest
import torch
import trl
from torch.testing import assert_close

from benchmarks.tiny import FAST_FAMILIES, tiny_model
from rlhf.data.example import Example
from rlhf.types import Completion, Trajectory
from tests.rlhf.support import PROMPTS, grpo_trainer, objects, save_model, varying, watch_gradients

TRL_SETTINGS = {
    "grpo": {"loss_type": "dapo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
}
CASES = [(family, "grpo") for family in (*FAST_FAMILIES, "lfm2")] + [("llama", each) for each in list(TRL_SETTINGS)[1:]]


def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(("family", "variant"), CASES)
def test_loss_and_gradient_equal_trls(family, variant):
    folder = save_model("model", tiny_model(family))
    config = trl.GRPOConfig(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        report_to="none",
        per_device_train_batch_size=12,
        num_generations=4,
        num_iterations=2,
        max_completion_length=40,
        temperature=0.8,
        beta=0.1,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "eager"},
        **TRL_SETTINGS[variant],
    )
    theirs = trl.GRPOTrainer(folder, varying, config, datasets.Dataset.from_list(PROMPTS))
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    nudge(theirs.model, 1)  # away from the reference
    # TRL gives GPT-2 the wrong positions under left padding, so there the prompts are of one length.
    prompts = PROMPTS[1:3] + PROMPTS[4:5] if family != "gpt2" else [{"prompt": f"Say {n}"} for n in range(3)]
    batch = theirs._generate_and_score_completions([row for row in prompts for _ in range(4)])
    nudge(theirs.model, 2)  # and from the old policy, so that clipping comes into play
    expected = theirs._compute_loss(theirs.model, batch)
    expected.backward()

    settings = {"lora_rank": 0, "kl_coef": 0.1, "temperature": 0.8, "max_new_tokens": 40}
    ours = grpo_trainer(objects(folder), variant=variant, ignore_unfinished=False, **settings)
    ours.network.model.load_state_dict(theirs.model.state_dict())
    samples = []
    for row in range(12):
        prompt, kept = (
            batch["prompt_ids"][row][batch["prompt_mask"][row].bool()],
            batch["completion_mask"][row].bool(),
        )
        tokens, old = (
            batch["completion_ids"][row][kept].tolist(),
            batch["old_per_token_logps"][row][kept].tolist(),
        )
        turn = Completion(prompt.tolist(), tokens, old)
        samples.append(Trajectory(Example("", []), [turn], [], varying([tokens])[0]))
    minibatch = ours.with_weights_and_reference(ours.with_advantages([samples[:4], samples[4:8], samples[8:]]))
    minibatch.per_token["old_logprobs"] = minibatch["sampler_logprobs"]  # As in any update after a step's first.
    gradients = watch_gradients(ours)
    loss, outputs = ours.engine.forward_backward(minibatch, ours.loss)
    ours.engine.step()

    assert ours.sampler_gap(minibatch, outputs["logprobs"]) > 0.05
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_close(list(gradients[0].values()), [each.grad for each in theirs.model.parameters()], atol=2e-5, rtol=1e-3)
