"""Model bundles: the manifest, loading, preprocessing and postprocessing."""
