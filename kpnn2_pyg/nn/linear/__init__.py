"""One hop as a layer: `PackedLinear`, `MaskedLinear` and `HopConv`."""
