"""Operations that a back end lacks, written with those that it has."""
