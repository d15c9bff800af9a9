"""The vocoder together with the discriminators that it trains against."""

from torch import nn

from modeling.hift.config import HiftConfig
from modeling.hift.discriminators import FULL_CHANNELS, Discriminators
from modeling.hift.generator import Hift
from modeling.recomputing import Block, blocks_of, set_recomputing


class Gan(nn.Module):
    """Without `discriminator_channels`, the two networks have the published proportion."""

    def __init__(self, generator: Hift, discriminator_channels: int | None = None) -> None:
        super().__init__()
        in_proportion = max(1, FULL_CHANNELS * generator.config.base_channels // HiftConfig.base_channels)
        self.generator = generator
        self.discriminator = Discriminators(discriminator_channels or in_proportion)

    def blocks(self) -> list[Block]:
        return blocks_of(self)

    def recompute_blocks(self) -> None:
        set_recomputing(self.generator, True)
