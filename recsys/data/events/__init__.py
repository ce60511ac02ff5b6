"""From a log of who took what to a retriever's histories, neighbour counts and batches."""
