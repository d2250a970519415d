"""Make a random model say given things, through the real engine and with its real log-probs."""

import numpy as np

from rlhf.rollout.sampling import Request


def script(monkeypatch, say):
    """`say(request, member)` gives a turn's token ids. They travel in the place of the random draws."""

    def uniforms(request, count):
        said = [say(request, request.skipped_draws // request.max_new_tokens + member) for member in range(count)]
        return np.array([(each * request.max_new_tokens)[: request.max_new_tokens] for each in said], np.float32)

    def sample(logits, tokens, temperature):
        return tokens.long(), (logits.float() / (temperature or 1)).log_softmax(-1).gather(1, tokens.long())

    monkeypatch.setattr(Request, "uniforms", uniforms)
    for module in ("runner", "step", "stock"):
        monkeypatch.setattr(f"rlhf.rollout.engine.{module}.sample", sample)


def script_turns(monkeypatch, tokenizer, *turns, end="<|im_end|>"):
    """Each episode says these in order, and then the last one again. A list has a text for each member."""

    def say(request, member):
        taken = tokenizer.decode(request.prompt).count("<|im_start|>assistant") - 1
        text = turns[min(taken, len(turns) - 1)]
        member = request.seed[-2] - 1 if taken else member
        return tokenizer.encode((text if isinstance(text, str) else text[member % len(text)]) + end)

    script(monkeypatch, say)
