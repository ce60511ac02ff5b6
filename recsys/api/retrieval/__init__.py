"""Where fitting and exporting a retriever differ from a ranker's."""
