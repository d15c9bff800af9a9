"""Images with line segments, for LineNet. A segment is two (x, y) points, in shares of the width and height."""
