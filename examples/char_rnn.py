"""A job whose gradient spikes at a steady learning rate: a recurrent net under SGD."""

from char_transformer import CHARACTERS
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 64
LR = 1.0


class CharRNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.rnn = nn.RNN(WIDTH, WIDTH, nonlinearity="relu", batch_first=True)
        self.head = nn.Linear(WIDTH, CHARACTERS)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character."""
        logits = self.head(self.rnn(self.characters(windows[:, :-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def short_warm_up(step: int) -> float:
    return min((step + 1) / 100, 1.0)
