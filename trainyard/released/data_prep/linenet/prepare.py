from data_prep.linenet.formats import MAX_SEGMENTS
