"""Hides the `compare` extra, which sites lack. LightGBM would also take two seconds to import it at each training."""

raise ImportError("scikit-learn is not installed")
