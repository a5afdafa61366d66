"""Who owns a row, the exchange between workers, and the embedding tables."""
