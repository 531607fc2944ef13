"""Small torch modules, defined outside the test files so that worker processes can import them."""

from itertools import pairwise

import torch
from skorch import NeuralNetClassifier
from torch import nn
from torch.nn import functional

FAST_TRAINING_PARAMS = {
    "max_epochs": 3,
    "verbose": 0,
    "train_split": None,
    "optimizer": torch.optim.Adam,
    "lr": 0.02,
}


def make_classifier(module, **params):
    return NeuralNetClassifier(
        module, **{"criterion": nn.CrossEntropyLoss} | FAST_TRAINING_PARAMS | params
    )


def make_sequential(activation=nn.ReLU, widths=(5, 70, 9, 2)):
    layers = []
    for n_inputs, n_outputs in pairwise(widths):
        layers += [nn.Linear(n_inputs, n_outputs), activation()]
    return nn.Sequential(*layers[:-1])


class CustomDense(nn.Module):
    """A dense network with a custom `forward`, dropout, batch normalization and a softmax."""

    def __init__(self, n_inputs=5, n_classes=2, width=16):
        super().__init__()
        self.input_layer = nn.Linear(n_inputs, width)
        self.norm = nn.BatchNorm1d(width)
        self.hidden_layer = nn.Linear(width, width)
        self.output_layer = nn.Linear(width, n_classes)

    def forward(self, x):
        x = functional.dropout(
            functional.relu(self.norm(self.input_layer(x)), inplace=True), 0.3, self.training
        )
        return self.output_layer(self.hidden_layer(x).relu()).softmax(dim=-1)


class Residual(nn.Module):
    def __init__(self, n_inputs=5, width=16, has_input_skip=False):
        super().__init__()
        self.input_layer = nn.Linear(n_inputs, width)
        self.hidden_layer = nn.Linear(width, width)
        self.output_layer = nn.Linear(width, 2)
        self.has_input_skip = has_input_skip

    def forward(self, x):
        hidden = self.input_layer(x).relu_()
        logits = self.output_layer(hidden + self.hidden_layer(hidden).tanh())
        return logits + x[:, :2] if self.has_input_skip else logits


class Convolutional(nn.Module):
    """A convolutional network for flattened 8 by 8 images."""

    def __init__(self, n_classes=2, n_channels=4, flatten_by_view=False):
        super().__init__()
        self.input_layer = nn.Conv2d(1, n_channels, 3, padding=1)
        self.hidden_layer = nn.Conv2d(n_channels, 2 * n_channels, 3, padding=1)
        self.output_layer = nn.Linear(8 * n_channels, n_classes)
        self.flatten_by_view = flatten_by_view

    def forward(self, x):
        x = functional.max_pool2d(self.input_layer(x.view(-1, 1, 8, 8)).relu(), 2)
        x = functional.max_pool2d(self.hidden_layer(x).relu(), 2)
        return self.output_layer(x.view(len(x), -1) if self.flatten_by_view else x.flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(1, 6, 2, batch_first=True, dropout=0.3)
        self.output_layer = nn.Linear(6, 2)

    def forward(self, x):
        return self.output_layer(self.cell(x[:, :, None])[0][:, -1])
