"""General utilities that depend on no other part of the package: files, threads and devices."""
