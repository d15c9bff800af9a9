"""One file for each job. This makes it a package, which a `scripts` folder of the user cannot shadow."""
