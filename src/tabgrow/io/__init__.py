"""Table files, output columns, and batch prediction on a Dask cluster."""
