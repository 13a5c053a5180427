"""The intermediate representation: Graphs whose nodes call operations on typed values."""
