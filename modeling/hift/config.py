"""The settings that define a HiFT vocoder. The defaults are CosyVoice2's."""

import itertools
import math
from dataclasses import dataclass, replace

from modeling.mel import HifiGanMel
from trainyard.errors import UserError

Dilations = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class HiftConfig:
    """The names are those of upstream's YAML, where it has one."""

    causal: bool = False
    """CosyVoice3's variant, which looks only a few frames ahead."""
    sampling_rate: int = 24000
    in_channels: int = 80
    base_channels: int = 512
    f0_channels: int = 512
    nb_harmonics: int = 8
    """The overtones of the source, beside its fundamental."""
    nsf_alpha: float = 0.1
    """The amplitude of the source's sines."""
    nsf_sigma: float = 0.003
    """The amplitude of the source's noise in voiced frames."""
    nsf_voiced_threshold: float = 10.0
    upsample_rates: tuple[int, ...] = (8, 5, 3)
    upsample_kernel_sizes: tuple[int, ...] = (16, 11, 7)
    n_fft: int = 16
    hop_len: int = 4
    """This and `n_fft` belong to the inverse STFT that ends the network."""
    resblock_kernel_sizes: tuple[int, ...] = (3, 7, 11)
    resblock_dilation_sizes: Dilations = ((1, 3, 5),) * 3
    source_resblock_kernel_sizes: tuple[int, ...] = (7, 7, 11)
    source_resblock_dilation_sizes: Dilations = ((1, 3, 5),) * 3
    lrelu_slope: float = 0.1
    audio_limit: float = 0.99
    conv_pre_look_right: int = 4

    @property
    def samples_per_frame(self) -> int:
        return math.prod(self.upsample_rates) * self.hop_len

    @property
    def loss_mel(self) -> HifiGanMel:
        """The mel loss covers the whole band, whatever the input's mel does."""
        return HifiGanMel(self.sampling_rate, 4 * self.samples_per_frame, self.samples_per_frame, bins=80)

    def for_frames(self, sample_rate: int, samples_per_frame: int, bins: int) -> "HiftConfig":
        """The same vocoder for another kind of mel. It upsamples in three steps that are as equal as they can be."""
        total = samples_per_frame / self.hop_len
        divisors = [number for number in range(int(total), 1, -1) if total % number == 0]
        choices = [rates for rates in itertools.combinations_with_replacement(divisors, 3) if math.prod(rates) == total]
        if not choices:
            raise UserError(
                f"a HiFT vocoder needs a hop of {self.hop_len} times three whole numbers above 1, "
                f"such as 256 or 300. The model's hop is {samples_per_frame}"
            )
        rates = min(choices)
        kernels = tuple(2 * rate + rate % 2 for rate in rates)
        return replace(
            self, sampling_rate=sample_rate, in_channels=bins, upsample_rates=rates, upsample_kernel_sizes=kernels
        )
