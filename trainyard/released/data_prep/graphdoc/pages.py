from data_prep.graphdoc.image_index import ImageIndex
from data_prep.graphdoc.pairing import find_pages
from data_prep.graphdoc.regions import MAX_REGIONS
