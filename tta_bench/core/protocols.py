"""The properties of each evaluation protocol. Code tests these properties, never a protocol's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProtocolSpec:
    """An evaluation protocol.

    Attributes:
        name: The value of `--protocols`.
        summary: A one-line definition.
        is_episodic: The model is reset for every image, so a batch is one image and images are independent.
        is_streaming: Each batch is seen once, in stream order, and is scored right after its steps.
        chains_shifts: One cell runs through all domains and shifts in order, then predicts the source dataset's
            clean images without adapting.
        mixes_stages: One cell shuffles the images of all domains and shifts into one stream.
    """

    name: str
    summary: str
    is_episodic: bool = False
    is_streaming: bool = False
    chains_shifts: bool = False
    mixes_stages: bool = False

    @property
    def has_stages(self) -> bool:
        """Whether one cell holds all domains and shifts. Otherwise each has a cell of its own."""
        return self.chains_shifts or self.mixes_stages

    @property
    def has_nested_epochs(self) -> bool:
        """Whether a run to the largest epoch count also gives every smaller count."""
        return not self.is_streaming


# In display order.
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        ProtocolSpec("episodic", "Each image is adapted to alone, starting from the source model.", is_episodic=True),
        ProtocolSpec("offline", "The model adapts to the whole test set, which is scored after each pass."),
        ProtocolSpec("online", "Batches arrive once, and each is scored after its steps.", is_streaming=True),
        ProtocolSpec(
            "continual",
            "As online, through a sequence of shifts or domains without a reset.",
            is_streaming=True,
            chains_shifts=True,
        ),
        ProtocolSpec(
            "mixed",
            "As online, with the images of all shifts or domains shuffled into one stream.",
            is_streaming=True,
            mixes_stages=True,
        ),
    )
}
