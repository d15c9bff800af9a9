"""LineNet: finds junctions, then verifies the segments between them. Points are (x, y) in cells of a stride-4 grid."""
