"""Conditioning on Noisy Targets (CNT). This package imports nothing but torch.

In training, a network is shown a hint: a noisy copy of its own target, with the noise level. At
inference the hint is pure noise. `noise` makes the hint, `embedding` turns it into a vector, and
`norms` conditions the normalisation layers on that vector. `recipe` has the settings.
`adapter`, `sites` and `survey` implement `add_cnt`, which does the same for any other network.
"""
