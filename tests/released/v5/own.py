"""The user's own code of the runs `own` and `object`."""

from torch import nn


class Net(nn.Module):
    def __init__(self, spec=None):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, returns_to_go, states, actions, first_step):
        return self.layer(states)
