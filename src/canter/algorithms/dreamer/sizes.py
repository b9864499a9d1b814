"""The sizes of Dreamer's networks."""

from typing import Literal, NamedTuple, TypeAlias

SizeName: TypeAlias = Literal["tiny", "small", "1m", "12m", "25m", "50m", "100m", "200m", "400m"]


class Size(NamedTuple):
    """The model's state is `memory` recurrent units in `blocks`, and `latents` choices among `classes`.

    Hidden layers have `width` units, and most networks have `layers` of them. Convolutions have a few times `channels`.
    """

    width: int
    memory: int
    classes: int
    channels: int
    latents: int = 32
    blocks: int = 8
    layers: int = 3
    bins: int = 255
    learning_rate: float = 4e-5

    @property
    def features(self) -> int:
        return self.memory + self.latents * self.classes


SIZES: dict[str, Size] = {
    "tiny": Size(
        width=32, memory=32, classes=4, channels=4, latents=8, blocks=1, layers=1, bins=41, learning_rate=4e-3
    ),
    "small": Size(
        width=64, memory=64, classes=8, channels=4, latents=8, blocks=1, layers=2, bins=63, learning_rate=2e-3
    ),
    **{
        name: Size(
            width,
            memory=8 * width,
            classes=width // 16,
            channels=width // 16,
            learning_rate=4e-4 if width == 64 else 4e-5,
        )
        for name, width in {
            "1m": 64,
            "12m": 256,
            "25m": 384,
            "50m": 512,
            "100m": 768,
            "200m": 1024,
            "400m": 1536,
        }.items()
    },
}
