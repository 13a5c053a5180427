"""Operations on typed values: the form that global and local graphs share."""
