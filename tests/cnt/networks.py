"""Small networks with each kind of norm layer that model libraries use."""

import torch
from torch import nn
from torch.nn import functional as F


class ChannelsFirstLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class BatchNormThenActivation(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training).relu_()


class Encoder(nn.Module):
    def __init__(self, batch_first, norm_first=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            8, 2, 16, 0, batch_first=batch_first, norm_first=norm_first
        )
        nested = batch_first and not norm_first
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), nested)
        self.batch_first, self.norm, self.head = batch_first, nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        padding = (torch.arange(x.shape[1]) >= 4).expand(len(x), -1)
        tokens = x if self.batch_first else x.transpose(0, 1)
        tokens = self.encoder(tokens, src_key_padding_mask=padding)
        return self.head(self.norm(tokens[:, 0] if self.batch_first else tokens[0]))


def convolutional(norm):
    return nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.Flatten(), nn.Linear(64, 3))


def on_tokens(norm):
    return nn.Sequential(nn.Linear(8, 8), norm, nn.Flatten(), nn.Linear(40, 3))


# Batch, tokens, rows and channels are alike in size where they can be, so that a wrong axis
# gives wrong numbers and not an error.
IMAGES, TOKENS = (5, 2, 6, 6), (5, 5, 8)
NETWORKS = {
    "BatchNorm": (lambda: convolutional(nn.BatchNorm2d(4)), IMAGES, {}),
    "GroupNorm": (lambda: convolutional(nn.GroupNorm(2, 4)), IMAGES, {}),
    "InstanceNorm": (lambda: convolutional(nn.InstanceNorm2d(4, affine=True)), IMAGES, {}),
    "channels first": (lambda: convolutional(ChannelsFirstLayerNorm(4)), IMAGES, {}),
    "fused activation": (lambda: convolutional(BatchNormThenActivation(4)), IMAGES, {}),
    "LayerNorm": (lambda: on_tokens(nn.LayerNorm(8)), TOKENS, {}),
    "LayerNorm of two axes": (lambda: on_tokens(nn.LayerNorm((5, 8))), TOKENS, {}),
    "LayerNorm without bias": (lambda: on_tokens(nn.LayerNorm(8, bias=False)), TOKENS, {}),
    "RMSNorm": (lambda: on_tokens(nn.RMSNorm(8)), TOKENS, {}),
    "encoder, batch first": (lambda: Encoder(True), TOKENS, {}),
    "encoder, sequence first": (lambda: Encoder(False, norm_first=True), TOKENS, {}),
    "places by name": (lambda: on_tokens(nn.ReLU()), TOKENS, {"places": ["0", "3"]}),
    "places by size": (lambda: convolutional(nn.ReLU()), IMAGES, {"places": {"1": 4}}),
}
