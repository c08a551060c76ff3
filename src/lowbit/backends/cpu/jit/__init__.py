"""From Python to machine code: a small vector language over LLVM, and its compiler."""
