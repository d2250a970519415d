"""The maths that CartPole and language models share, as pure torch functions.

Losses come back unreduced; `classic.core.weights` says how much each term counts.

Shapes, here and in `rlhf`:

    T  time steps           N  transitions, or scored tokens      B  episodes, or completions
    P  groups (prompts)     G  members of a group                 V  vocabulary
    H  hidden size          ...  any shape, the same throughout

Log-probs are named for whose they are: *current* (being trained), *old* (before this update),
*reference* (the anchor of the KL penalty) and *sampler* (as drawn by the rollout engine).
"""
