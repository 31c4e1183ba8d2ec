"""HTTP dialects and batch files, translated to and from the engine's own calls."""
