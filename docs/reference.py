"""Builds the API reference from the docstrings: python docs/reference.py FOLDER."""

import sys
import warnings
from pathlib import Path

import pdoc
import pdoc.render

import bitexp

# The package loads its names on first use, and pdoc reads only those that are there.
vars(bitexp).update({name: getattr(bitexp, name) for name in bitexp.__all__})
warnings.filterwarnings("error", "Found .* in bitexp.__all__")
# A TypedDict does not record which of its bases each key came from.
warnings.filterwarnings("ignore", "Cannot determine where")
pdoc.render.configure(docformat="google")
pdoc.pdoc("bitexp", "bitexp.settings.keywords", output_directory=Path(sys.argv[1]))
