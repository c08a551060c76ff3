"""Other tools' quantized checkpoints. Each reader gives `Stored` tensors of `Quantized` pieces, for `keep` to pack."""
